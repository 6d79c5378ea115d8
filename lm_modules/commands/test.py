"""`test`: score weights on a corpus, or on their run's test split."""

from .validate import score


def main(argv: list[str]) -> None:
    score("test", argv)
