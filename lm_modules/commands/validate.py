"""`validate`: score weights on a corpus, or on their run's validation split."""

from .run.scoring import score


def main(argv: list[str]) -> None:
    score("validate", argv)
