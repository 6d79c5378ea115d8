"""SentencePiece models, such as LLaMA's `tokenizer.model`."""

import base64
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UserError
from .base import Tokenizer
from .pretrained import save_backend

_SPACE = "\u2581"


class SentencePieceTokenizer(Tokenizer):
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

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._backend.encode(texts)

    def decode(self, ids: Any) -> str:
        return self._backend.decode([int(token) for token in ids if 0 <= token < self.vocab_size])

    @cached_property
    def start_ids(self) -> list[int]:
        return [self._backend.bos_id()] if self._backend.bos_id() >= 0 else []

    @cached_property
    def pieces(self) -> list[bytes]:
        return [self._piece(index) for index in range(self.vocab_size)]

    def _piece(self, index: int) -> bytes:
        if self._backend.is_control(index) or self._backend.is_unknown(index):
            return b""
        piece = self._backend.id_to_piece(index)
        return bytes.fromhex(piece[3:5]) if self._backend.is_byte(index) else piece.replace(_SPACE, " ").encode()

    def record(self) -> dict[str, Any]:
        return {"kind": "sentencepiece", "model": base64.b64encode(self._model).decode()}

    def save_pretrained(self, folder: str | Path) -> None:
        backend = self._backend
        roles = {"unk": backend.unk_id(), "bos": backend.bos_id(), "eos": backend.eos_id(), "pad": backend.pad_id()}
        config = {f"{role}_token": backend.id_to_piece(index) for role, index in roles.items() if index >= 0}
        save_backend(self._converted(config), config, folder)

    def _converted(self, config: dict[str, str]) -> Any:
        """The same model for the `tokenizers` library."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors

        proto = ModelProto.FromString(self._model)
        spec, normal, kinds = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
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
        steps += [normalizers.Prepend(_SPACE)] if normal.add_dummy_prefix else []
        converted = Tokenizer(model)
        converted.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
        undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        converted.decoder = decoders.Sequence(undo + ([decoders.Strip(" ", 1)] if normal.add_dummy_prefix else []))
        converted.add_special_tokens([p.piece for p in proto.pieces if p.type in (kinds.CONTROL, kinds.UNKNOWN)])
        if start := config.get("bos_token"):
            converted.post_processor = processors.TemplateProcessing(
                [start, "$A"], special_tokens=[(start, ids[start])]
            )
        return converted
