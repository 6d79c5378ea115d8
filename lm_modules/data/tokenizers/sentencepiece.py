"""SentencePiece models, such as LLaMA's `tokenizer.model`."""

import base64
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from ...errors import UserError
from .templates import named_template
from .tokenizer import Tokenizer

_SPACE = "\u2581"


class SentencePieceTokenizer(Tokenizer):
    """A chat template beside the model brings two more entries of `chat`, which transformers would read there too.

    `tokens` names ids beyond the model's own. With `joined`, no space is put before text that follows a special token.
    """

    name = "SentencePiece tokens"

    def __init__(self, model: bytes, origin: str = "The stored tokenizer") -> None:
        import sentencepiece

        self._model, self._backend = model, sentencepiece.SentencePieceProcessor()
        try:
            self._backend.LoadFromSerializedProto(model)
        except (RuntimeError, OSError, ValueError):
            raise UserError(
                f"{origin} is none of tokenizer.json, a SentencePiece model, vocab.json and meta.pkl, or is damaged."
            ) from None
        self.vocab_size = self._backend.vocab_size()
        self.eos_id = self._backend.eos_id() if self._backend.eos_id() >= 0 else None
        self.bos_id = self._backend.bos_id() if self._backend.bos_id() >= 0 else None

    def with_chat(self, **settings: Any) -> "SentencePieceTokenizer":
        other = super().with_chat(tokens=settings.pop("tokens", None))
        other.vocab_size = self._backend.vocab_size() + len(other.chat.get("tokens", ()))
        return Tokenizer.with_chat(other, **settings)

    def beside(self, config: dict[str, Any]) -> "SentencePieceTokenizer":
        """With the chat template of a `tokenizer_config.json`, if it has one."""
        if not (template := named_template(config)):
            return self
        added = {int(index): token["content"] for index, token in config.get("added_tokens_decoder", {}).items()}
        tokens = list(takewhile(bool, map(added.get, count(self.vocab_size))))
        needed = any(token and token in template for token in tokens)
        return self.with_chat(template=template, tokens=tokens if needed else None, joined=not config.get("legacy"))

    @cached_property
    def named_ids(self) -> dict[str, int]:
        backend, size = self._backend, self._backend.vocab_size()
        own = {backend.id_to_piece(i): i for i in range(size) if backend.is_control(i) or backend.is_unknown(i)}
        return own | {token: size + i for i, token in enumerate(self.chat.get("tokens", ()))}

    @cached_property
    def _joining(self) -> Any:
        proto = self.proto()
        proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
        return type(self._backend)(model_proto=proto.SerializeToString())

    def proto(self) -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(self._model)

    def encode_ordinary(self, text: str, first: bool) -> list[int]:
        return (self._joining if self.chat.get("joined") and not first else self._backend).encode(text)

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._backend.encode(texts)

    def decode(self, ids: Any) -> str:
        return self._backend.decode([int(token) for token in ids if 0 <= token < self._backend.vocab_size()])

    @cached_property
    def start_ids(self) -> list[int]:
        return [] if self.bos_id is None else [self.bos_id]

    @cached_property
    def pieces(self) -> list[bytes]:
        return [self._piece(index) for index in range(self.vocab_size)]

    def _piece(self, index: int) -> bytes:
        if index >= self._backend.vocab_size() or self._backend.is_control(index) or self._backend.is_unknown(index):
            return b""
        piece = self._backend.id_to_piece(index)
        return bytes.fromhex(piece[3:5]) if self._backend.is_byte(index) else piece.replace(_SPACE, " ").encode()

    def identity(self) -> dict[str, Any]:
        return {"kind": "sentencepiece", "model": base64.b64encode(self._model).decode()}

    def converted(self) -> tuple[Any, dict[str, Any]]:
        backend = self._backend
        roles = {"unk": backend.unk_id(), "bos": backend.bos_id(), "eos": backend.eos_id(), "pad": backend.pad_id()}
        config = {f"{role}_token": backend.id_to_piece(index) for role, index in roles.items() if index >= 0}
        return self._converted(config), config

    def _converted(self, config: dict[str, str]) -> Any:
        """The same model for the `tokenizers` library."""
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

        proto = self.proto()
        spec, normal, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
        ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
        if spec.model_type not in (spec.UNIGRAM, spec.BPE) or spec.treat_whitespace_as_suffix:
            raise UserError("Only unigram and BPE SentencePiece models, with leading spaces, have a tokenizer.json.")
        model: Any
        if spec.model_type == spec.UNIGRAM:
            scores = [(piece.piece, piece.score) for piece in proto.pieces]
            model = models.Unigram(scores, self._backend.unk_id(), spec.byte_fallback)
        else:
            # SentencePiece merges the pair whose union scores highest, however that union splits.
            ranked = sorted((p for p in proto.pieces if p.type == kinds.NORMAL), key=lambda piece: -piece.score)
            pairs = [(p.piece[:i], p.piece[i:]) for p in ranked for i in range(1, len(p.piece))]
            merges = [pair for pair in pairs if pair[0] in ids and pair[1] in ids]
            model = models.BPE(
                ids, merges, unk_token=config["unk_token"], fuse_unk=True, byte_fallback=spec.byte_fallback
            )
        steps: list[Any] = [normalizers.Precompiled(normal.precompiled_charsmap)] if normal.precompiled_charsmap else []
        if normal.remove_extra_whitespaces:
            steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
        converted = Tokenizer(model)
        if normal.add_dummy_prefix and self.chat.get("joined"):
            converted.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        elif normal.add_dummy_prefix:
            steps.append(normalizers.Prepend(_SPACE))
        converted.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
        undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        converted.decoder = decoders.Sequence(undo + ([decoders.Strip(" ", 1)] if normal.add_dummy_prefix else []))
        converted.add_special_tokens(list(self.named_ids))
        if start := config.get("bos_token"):
            converted.post_processor = processors.TemplateProcessing(
                [start, "$A"], special_tokens=[(start, ids[start])]
            )
        return converted
