from proxy.tools.demo.fetch import install_from_conda as install

__all__ = ["install"]
