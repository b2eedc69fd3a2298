// Numbers and times as text. A number that is not known stays null.

const known = (format) => (value) => (value == null ? null : format(value));
const grouped = new Intl.NumberFormat("en");
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const dayAndTime = new Intl.DateTimeFormat("en-GB", { weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
const isToday = (at) => new Date(1000 * at).toDateString() === today();

export const today = () => new Date().toDateString();
export const whole = known((n) => grouped.format(Math.round(n)));
export const rate = known((n) => (n < 100 ? n.toFixed(1) : whole(n)));
export const percent = known((fraction) => `${Math.round(100 * fraction)}%`);
export const gibibytes = known((bytes) => (bytes / 2 ** 30).toFixed(1));
export const clock = (at) => (isToday(at) ? timeOfDay : dayAndTime).format(1000 * at);
export const counted = (n, one, many = `${one}s`) => `${n} ${n === 1 ? one : many}`;

export const duration = known((seconds) => {
  if (seconds < 0.995) return `${seconds.toFixed(2)} s`;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
});
