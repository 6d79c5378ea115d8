"""Distillation: the student learns a frozen teacher's distribution of the next token."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..batch import IGNORE, Batch, BatchContext, current_context
from ..callbacks.storage.secrets import without_secrets
from ..data.tokenizers import from_record
from ..data.tokenizers.choice import WeightsVocabulary
from ..errors import UserError, require_positive
from ..inference.generation import eval_mode
from ..inference.sampling import SamplingParams
from ..models.module import LanguageModel
from ..models.network import Scores
from ..models.objective import Objective
from ..ops.divergence import HeadInput, linear_divergence
from ..ops.loss import HeadWeights
from ..weights.loading import open_weights
from .sampling import padded_rows, prompts_of, sample_completions

_OWN_SAMPLES = ("max_new_tokens", "generation_batch_size")  # The settings of `on_policy`.


@dataclass(eq=False)
class Distill(Objective):
    """The divergence from a teacher over the whole vocabulary, at each token of an answer. It has TRL's loss.

    Args:
        teacher: Any weights that `load` opens, of any architecture, with the student's tokenizer.
        on_policy: Train on the student's own completions of the prompts, in place of the data's answers.
        beta: 0 is the forward KL, from the teacher, and 1 the reverse KL. Between them lies the generalised
            Jensen-Shannon divergence. By default 0, and with `on_policy` 1.
        temperature: Divides both models' logits, and the student's in sampling.
        max_new_tokens: With `on_policy`, the most tokens in a completion.
        generation_batch_size: With `on_policy`, the most completions that one device samples at once.
    """

    teacher: str | Path | None = None
    on_policy: bool = False
    beta: float | None = None
    temperature: float = 1.0
    max_new_tokens: int = 512
    generation_batch_size: int = 64

    constant_modules = unsaved_modules = ("teacher",)

    def __post_init__(self) -> None:
        if not isinstance(self.teacher, str | Path) or not self.teacher:
            raise UserError("Distillation needs a teacher's weights. Give their path or name as --objective.teacher.")
        self._beta = float(self.on_policy if self.beta is None else self.beta)
        if not 0 <= self._beta <= 1:
            raise UserError(f"beta must be from 0 to 1, not {self.beta}.")
        if not 0 < self.temperature < math.inf:
            raise UserError(f"temperature must be a number above 0, not {self.temperature}.")
        for name in _OWN_SAMPLES:
            require_positive(**{name: getattr(self, name)})
            if not self.on_policy and getattr(self, name) != getattr(Distill, name):
                raise UserError(f"{name} is a setting of on_policy, which is off. Add --objective.on_policy true.")
        self.data_form = "prompts" if self.on_policy else "tokens"
        self._name = without_secrets(str(self.teacher))
        try:
            self._weights = open_weights(self.teacher)
        except UserError as error:
            raise UserError(f"The teacher does not open. {error}") from None

    @property
    def vocabulary(self) -> WeightsVocabulary:
        """The teacher's, which a student without weights takes."""
        return self._weights.vocabulary

    def settings(self) -> dict[str, Any]:
        recorded = super().settings()["objective"] | {"teacher": self._weights.fingerprint, "beta": self._beta}
        del recorded["generation_batch_size"], recorded["data_form"]
        return {"objective": recorded}

    def extra_modules(self, model: LanguageModel) -> dict[str, nn.Module]:
        with torch.random.fork_rng(devices=[]):  # The student's dropout does not depend on its teacher.
            return {"teacher": self._weights.build().requires_grad_(False).eval()}

    def completion_shape(self) -> tuple[int, int]:
        return (1, self.max_new_tokens) if self.on_policy else (0, 0)

    def check_model(self, model: LanguageModel) -> None:
        """Either embedding may be padded beyond the tokenizer, but each token must have the same id in both."""
        teacher = _teacher_of(model)
        difference = ""
        if not (teacher.tokenizer_record and model.tokenizer_record):
            if teacher.vocab_size != model.vocab_size:
                difference = f"it has {teacher.vocab_size:,} ids, and the student {model.vocab_size:,}"
        elif teacher.tokenizer_record != model.tokenizer_record:
            difference = _first_difference(teacher.tokenizer_record, model.tokenizer_record)
        if difference:
            raise UserError(
                f"The teacher {self._name} has another vocabulary than the student: {difference}. "
                "Choose a teacher with the student's tokenizer."
            )

    def check_checkpoint(self, saved: Any) -> None:
        fingerprint = self._weights.fingerprint
        if isinstance(saved, dict) and saved.get("teacher", fingerprint) != fingerprint:
            raise UserError(
                f"The checkpoint was trained with another teacher than {self._name}: its fingerprint was "
                f"{saved['teacher']} and is {fingerprint}. Give that teacher, or start a new run from these weights."
            )

    def loss(self, model: LanguageModel, batch: Batch) -> Scores:
        if not self.on_policy:
            return Scores(self._divergence(model, batch))
        prompts, teacher = prompts_of(model, batch), _teacher_of(model)
        if batch.first_prompt == 0:
            params = SamplingParams(self.max_new_tokens, self.temperature, vocab_size=_shared_ids(model))
            window = min(filter(None, (model.context_window, teacher.context_window)), default=None)
            prompts.rollouts, _ = sample_completions(model, prompts.all, 1, params, self.generation_batch_size, window)
        completions = prompts.rollouts[batch.first_prompt : batch.first_prompt + len(batch.inputs)]
        contexts, targets = [each.prompt.ids for each in completions], [each.ids for each in completions]
        rows = padded_rows(contexts, targets, batch.inputs.device)
        with rows.context:
            return Scores(self._divergence(model, rows), count=sum(map(len, targets)))

    def _divergence(self, model: LanguageModel, batch: Batch) -> Tensor:
        """The sum over the batch's scored targets.

        Sharded heads are whole only while their networks run, so both are reached through a `TokenLoss`. In place of
        targets it gets each token's place in the batch, by which it finds the teacher's hidden state.
        """
        places, context = _places(batch)
        teacher = _teacher_of(model)
        seen = _TeacherStates(batch.inputs.numel(), teacher.network.is_sharded)
        with eval_mode(teacher), context:
            teacher.network(batch.inputs, places, positions=batch.positions, per_token=seen.keep)
        settings = _shared_ids(model), self._beta, self.temperature

        def losses(hidden: Tensor, head: HeadWeights | None, own_places: Tensor) -> Tensor:
            return linear_divergence(HeadInput(hidden, head), seen.at(own_places), *settings)

        with context:
            return model.network(batch.inputs, places, positions=batch.positions, per_token=losses).loss.sum()


class _TeacherStates:
    """The input of the teacher's head at each place of a batch, and that head."""

    def __init__(self, size: int, is_sharded: bool) -> None:
        self._size, self._is_sharded = size, is_sharded
        self._input: HeadInput | None = None

    def keep(self, hidden: Tensor, head: HeadWeights | None, places: Tensor) -> Tensor:
        """A `TokenLoss` of 0. A network that reads in chunks calls it for each."""
        if self._input is None:
            if head is not None and self._is_sharded:  # The gathered weights are about to be freed.
                head = head._replace(weight=head.weight.clone(), bias=None if head.bias is None else head.bias.clone())
            self._input = HeadInput(hidden.new_zeros(self._size + 1, hidden.shape[1]), head)
        self._input.hidden[self._rows(places)] = hidden
        return hidden.new_zeros(len(hidden))

    def at(self, places: Tensor) -> HeadInput:
        assert self._input is not None
        return self._input._replace(hidden=self._input.hidden[self._rows(places)])

    def _rows(self, places: Tensor) -> Tensor:
        return places.where(places != IGNORE, self._size)  # Masked tokens share a spare row.


def _places(batch: Batch) -> tuple[Tensor, BatchContext]:
    """The batch's targets with each that is scored replaced by its flat index, and their context."""

    def numbered(targets: Tensor) -> Tensor:
        indices = torch.arange(targets.numel(), device=targets.device).view(targets.shape)
        return indices.where(targets != IGNORE, IGNORE)

    places, known = numbered(batch.targets), current_context()
    if not known.describes(batch.targets) or known.host_targets is None:
        return places, BatchContext(batch.inputs, places, batch.positions)
    on_host = BatchContext(None, numbered(known.host_targets), known.host_positions)
    move = partial(Tensor.to, device=places.device, non_blocking=places.is_cuda)
    return places, on_host.moved(batch.inputs, places, batch.positions, move)


def _teacher_of(model: LanguageModel) -> LanguageModel:
    return model.get_submodule("teacher")  # type: ignore[return-value]


def _shared_ids(model: LanguageModel) -> int:
    return min(model.vocab_size, _teacher_of(model).vocab_size)


def _first_difference(teacher_record: dict[str, Any], student_record: dict[str, Any]) -> str:
    """In words, where the teacher's tokenizer lacks one of the student's tokens. It is empty if it has them all."""
    teacher, student = from_record(teacher_record), from_record(student_record)
    for token, piece in enumerate(student.pieces):
        if token >= teacher.vocab_size:
            return f"its tokenizer has {teacher.vocab_size:,} ids, and the student's {student.vocab_size:,}"
        if piece and teacher.pieces[token] and piece != teacher.pieces[token]:
            texts = (repr(each.decode(errors="replace")) for each in (teacher.pieces[token], piece))
            return "id {} is {} there, and {} in the student's".format(token, *texts)
    return ""
