"""The data's line in the start-up summary."""

from .corpus import Corpus


def describe(corpus: Corpus) -> str:
    paths = corpus.settings.paths
    name = paths[0].partition("?")[0].partition("#")[0] if "://" in paths[0] else paths[0]
    if name == "builtin":
        name = "the Python reference manual (builtin)"
    if len(paths) > 1:
        name += f" and {len(paths) - 1} more"
    notes = [f"{len(corpus.paths):,} files"] if len(corpus.paths) > 1 else []
    if corpus.files_left_out:
        notes.append(f"{corpus.files_left_out:,} other files left out")
    if corpus.settings.mix and corpus.train:
        notes.append("mixed " + ":".join(f"{weight:g}" for weight in corpus.settings.mix))

    splits = {"for training": corpus.train, "for validation" if corpus.train else "to score": corpus.val}
    sizes = {role: sum(rows.units for rows in split) for role, split in (splits | {"for testing": corpus.test}).items()}
    unit = corpus.tokenizer.name if corpus.tokenizer else "tokens"
    counted = "examples" if corpus.has_answers else unit
    parts = [
        f"{size:,} {'' if i else counted + ' '}{role}"
        for i, (role, size) in enumerate(s for s in sizes.items() if s[1])
    ]
    if corpus.has_answers:
        parts.append(f"{corpus.truncated:,} truncated")
    if corpus.left_out:
        parts.append(f"{corpus.left_out:,} records left out (no text, answer or label)")
    return (
        f"{name}{' (' + ', '.join(notes) + ')' if notes else ''}: {', '.join(parts)}; vocabulary {corpus.vocab_size:,}"
    )
