"""What a run's files hold, and the tokenizer that goes with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from .fields import Fields
from .formats import Source, recognise
from .preparation import characters
from .settings import Settings
from .stream import TokenFile
from .vocabularies.simple import ByteTokenizer, CharTokenizer
from .vocabulary import Pretrained, Vocabulary


@dataclass
class Contents:
    """Recognised files, with their tokenizer."""

    items: dict[Path, list[TokenFile | Source]]
    vocabulary: Vocabulary
    has_answers: bool

    @classmethod
    def of(cls, paths: Sequence[Path], settings: Settings, pretrained: Pretrained | None = None) -> "Contents":
        vocabulary = Vocabulary(settings.tokenizer, settings.vocab_size, pretrained)
        any_bytes = isinstance(vocabulary.tokenizer, ByteTokenizer)
        items = {path: recognise(path, settings.format, settings.encoding, any_bytes) for path in paths}
        for found in items.values():
            found[:] = [vocabulary.look_beside(item) if isinstance(item, TokenFile) else item for item in found]
        contents = cls(items, vocabulary, _has_answers([i for found in items.values() for i in found], settings.fields))
        if contents.sources and vocabulary.tokenizer is None:
            vocabulary.refuse_new_table(bool(contents.token_files))
            if not (chars := characters(contents.sources, settings.fields, contents.has_answers)):
                raise UserError(f"{contents.sources[0]} is empty: it holds no text.")
            vocabulary.offer(CharTokenizer(chars), "the text's character table")
        return contents

    @property
    def token_files(self) -> list[TokenFile]:
        return [item for found in self.items.values() for item in found if isinstance(item, TokenFile)]

    @property
    def sources(self) -> list[Source]:
        return [item for found in self.items.values() for item in found if isinstance(item, Source)]


def _has_answers(items: Sequence[TokenFile | Source], fields: Fields) -> bool:
    kinds = {isinstance(item, Source) and fields.has_answers(item): item.path for item in items}
    if len(kinds) > 1 or (fields.answer_template and False in kinds):
        answers = f"{kinds[True]} holds prompts and answers" if True in kinds else "data.answer_template is set"
        raise UserError(f"{answers}, but {kinds[False]} holds plain documents. A run takes one kind.")
    return True in kinds
