"""SentencePiece models, such as LLaMA's `tokenizer.model`."""

import base64
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ...errors import UserError
from .tokenizer import Tokenizer, named_template

_SPACE = "\u2581"  # How SentencePiece writes a space in its pieces.


class SentencePieceTokenizer(Tokenizer):
    """From the bytes of a model file. Messages call it `origin`.

    A `tokenizer_config.json` with a chat template brings two more entries of `chat`. `tokens` names the ids beyond the
    model's own. With `joined`, no space is put before text that follows a special token.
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
        if self._backend.eos_id() >= 0:
            self.eos_id = self._backend.eos_id()
        if self._backend.bos_id() >= 0:
            self.bos_id = self._backend.bos_id()

    def proto(self) -> Any:
        """The model file, parsed anew."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(self._model)

    @cached_property
    def pieces(self) -> list[bytes]:
        return [self._piece(index) for index in range(self.vocab_size)]

    def _piece(self, index: int) -> bytes:
        if index >= self._backend.vocab_size() or self._is_special(index):
            return b""
        piece = self._backend.id_to_piece(index)
        if self._backend.is_byte(index):  # It is written as <0x0A>.
            return bytes.fromhex(piece[3:5])
        return piece.replace(_SPACE, " ").encode()

    def _is_special(self, index: int) -> bool:
        return self._backend.is_control(index) or self._backend.is_unknown(index)

    @cached_property
    def named_ids(self) -> dict[str, int]:
        size = self._backend.vocab_size()
        own = {self._backend.id_to_piece(index): index for index in range(size) if self._is_special(index)}
        return own | {token: size + i for i, token in enumerate(self.chat.get("tokens", ()))}

    @cached_property
    def start_ids(self) -> list[int]:
        return [] if self.bos_id is None else [self.bos_id]

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._backend.encode(texts)

    def encode_ordinary(self, text: str, first: bool) -> list[int]:
        if self.chat.get("joined") and not first:
            return self._backend_without_prefix.encode(text)
        return self._backend.encode(text)

    @cached_property
    def _backend_without_prefix(self) -> Any:
        proto = self.proto()
        proto.normalizer_spec.add_dummy_prefix = False
        proto.normalizer_spec.remove_extra_whitespaces = False
        return type(self._backend)(model_proto=proto.SerializeToString())

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids if 0 <= token < self._backend.vocab_size()])

    def with_chat(self, **settings: Any) -> "SentencePieceTokenizer":
        other = super().with_chat(tokens=settings.pop("tokens", None))  # First, since `end_token` may be one of them.
        other.vocab_size = self._backend.vocab_size() + len(other.chat.get("tokens", ()))
        return Tokenizer.with_chat(other, **settings)

    def with_config(self, config: dict[str, Any]) -> "SentencePieceTokenizer":
        """A copy with the chat template of a `tokenizer_config.json`, and the added tokens if the template uses any."""
        template = named_template(config)
        if not template:
            return self
        added = {int(index): token["content"] for index, token in config.get("added_tokens_decoder", {}).items()}
        tokens: list[str] = []
        while added.get(self.vocab_size + len(tokens)):
            tokens.append(added[self.vocab_size + len(tokens)])
        is_used = any(token in template for token in tokens)
        return self.with_chat(template=template, tokens=tokens if is_used else None, joined=not config.get("legacy"))

    def identity(self) -> dict[str, Any]:
        return {"kind": "sentencepiece", "model": base64.b64encode(self._model).decode()}

    def to_huggingface(self) -> tuple[Any, dict[str, Any]]:
        import tokenizers
        from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

        backend, proto = self._backend, self.proto()
        roles = {"unk": backend.unk_id(), "bos": backend.bos_id(), "eos": backend.eos_id(), "pad": backend.pad_id()}
        config = {f"{role}_token": backend.id_to_piece(index) for role, index in roles.items() if index >= 0}
        converted = tokenizers.Tokenizer(self._huggingface_model(proto))

        spec = proto.normalizer_spec
        normalize: list[Any] = []
        decode: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if spec.precompiled_charsmap:
            normalize.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            normalize += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
        if spec.add_dummy_prefix:
            decode.append(decoders.Strip(" ", 1))
            if self.chat.get("joined"):
                converted.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
            else:
                normalize.append(normalizers.Prepend(_SPACE))
        normalize.append(normalizers.Replace(" ", _SPACE))
        converted.normalizer = normalizers.Sequence(normalize)
        converted.decoder = decoders.Sequence(decode)

        converted.add_special_tokens(list(self.named_ids))
        if self.bos_id is not None:
            bos = config["bos_token"]
            converted.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, self.bos_id)])
        return converted, config

    def _huggingface_model(self, proto: Any) -> Any:
        """The pieces as a unigram or BPE model of the `tokenizers` library."""
        from tokenizers import models

        spec, unk_id = proto.trainer_spec, self._backend.unk_id()
        if spec.model_type not in (spec.UNIGRAM, spec.BPE) or spec.treat_whitespace_as_suffix:
            raise UserError("Only unigram and BPE SentencePiece models, with leading spaces, have a tokenizer.json.")
        if spec.model_type == spec.UNIGRAM:
            return models.Unigram([(piece.piece, piece.score) for piece in proto.pieces], unk_id, spec.byte_fallback)

        # SentencePiece merges the pair whose union scores highest, however that union splits.
        ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
        normal = [piece for piece in proto.pieces if piece.type == proto.SentencePiece.NORMAL]
        merges = []
        for union in sorted(normal, key=lambda piece: -piece.score):
            for cut in range(1, len(union.piece)):
                left, right = union.piece[:cut], union.piece[cut:]
                if left in ids and right in ids:
                    merges.append((left, right))
        unk_token = self._backend.id_to_piece(unk_id)
        return models.BPE(ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=spec.byte_fallback)
