"""The LightningModule that every architecture shares: its settings, weights, optimiser and checkpoint record."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, ClassVar

import torch
from pytorch_lightning.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn

from ..batch import Batch
from ..errors import UserError
from ..safe_loading import SafeLoading
from . import lora, quantizing
from .compiling import compile_blocks
from .config import Affects, ModelConfig, constructor_parameters, records_arguments, takes_settings
from .filling import Values, materialize, seeded_value, stays_empty
from .frozen import COMPUTE_TYPES, CastWeights
from .network import Network, Scores, State, whole_shape
from .objective import add_unsaved, objective_of
from .optimizer import base_lr, build_optimizer, check_trained_dtype
from .spec import ModelSpec
from .steps import OwnsGradients, Steps, in_batch_context

FORMAT_VERSION = 1
RECORD_KEY = "lm_modules"  # A checkpoint's key for the result of `record`.
STAGES_KEY = "lora_stages"  # Its key for `earlier_stages`.
PASSTHROUGH = "passthrough."  # In a checkpoint's state dict and among plain weights, this prefix marks those tensors.
OWN = "own."  # Among plain weights, this prefix marks a subclass's own tensors.


class LanguageModel(SafeLoading, Steps):
    """A network and an objective, as a LightningModule. Each architecture is a subclass.

    It either sets `spec`, or sets `architecture` and passes its network's class and its settings to `build`.

    Attributes:
        config: The settings, with their defaults worked out.
        objective: What `loss` computes.
        network: The torch module that turns tokens into logits.
    """

    spec: ClassVar[ModelSpec] = ModelSpec("")
    architecture: ClassVar[str]  # `spec.name`: the name under which checkpoints record the class.
    rows_to_loggers = True  # Our callbacks give a Trainer's loggers the rows of metrics.jsonl.
    _arguments: dict[str, Any] = {}  # What the subclasses' constructors were given.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Complete a subclass: its spec, its constructor's flags and record, and the batch's context for its loss."""
        super().__init_subclass__(**kwargs)
        wrappers = {"__init__": records_arguments, "loss": in_batch_context, "training_step": in_batch_context}
        for name, wrap in wrappers.items():
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if owner is cls or not issubclass(owner, Steps):  # Its own method, or a mixin's.
                setattr(cls, name, wrap(getattr(cls, name)))
        if "spec" in vars(cls):
            cls.architecture = cls.spec.name
            cls.__init__ = takes_settings(cls.spec.config)(cls.__init__)  # type: ignore[method-assign]
        elif "architecture" in vars(cls) and cls.architecture != cls.spec.name:
            cls.spec = ModelSpec(cls.architecture, cls.spec.config, cls.spec.network)

    @takes_settings(ModelConfig)
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        settings.pop("_class_path", None)  # LightningCLI stores it among the hyperparameters.
        defaults = self.defaults()
        self.objective = objective_of(defaults | settings)
        recorded = self.objective.settings()
        for name in recorded.keys() & settings.keys() - {"objective"}:
            if settings[name] not in (defaults[name], recorded[name]):
                raise UserError(f"{name} is {settings[name]}, and the objective has {recorded[name]}. Give only one.")
        self.config: Any = self.spec.config(**settings | recorded)
        self.vocab_size: int = self.config.vocab_size
        self.ctx_len: int = self.config.ctx_len
        self.learning_rate = base_lr(self.config)  # Under the name that Lightning's tuner sets.
        self.tokenizer_record: dict[str, Any] | None = None
        self.generation: dict[str, Any] = {}  # As in transformers' generation_config.json.
        self.source: Mapping[str, Tensor] | None = None  # Weights to start from, by the names of `plain_weights`.
        # What the weights came with that no network uses, such as a vision tower. It stays on the host, for an export.
        self.passthrough: dict[str, Tensor] = {}
        self.earlier_stages: dict[str, Any] | None = None  # Under LoRA: the base model, and adapters merged into it.
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        self._build_settings: dict[str, Any] = {}
        self._cast_weights: CastWeights | None = None  # While a Trainer runs in mixed precision.
        self._own_weights_loaded = False
        if self.spec.network is not None:
            config: Any = self.config
            if self._turns_dropout_off():
                config = replace(config, dropout=0.0)
            self._assemble(functools.partial(self.spec.network, config))

    # Settings.

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting in one dict of plain data. Passed to the class, it makes the same model."""
        return self._arguments | self.config.to_dict() | self._build_settings

    def shareable_settings(self) -> dict[str, Any]:
        """The settings as checkpoints store them, without this machine's paths."""
        return self.settings

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every setting that the class takes, with those that it hands to its bases, and each one's default or None."""
        found = {}
        for base in reversed(cls.__mro__):
            if issubclass(base, LanguageModel):
                for parameter in constructor_parameters(base.__init__):
                    found[parameter.name] = None if parameter.default is parameter.empty else parameter.default
        return found

    @classmethod
    def setting_names(cls, *affects: Affects, inherited: bool | None = None) -> frozenset[str]:
        """The settings that affect any of these. `inherited` narrows them to those that weights pass on, or do not."""
        kinds: dict[str, Mapping[str, Any]] = {each.name: each.metadata for each in fields(cls.spec.config)}
        if "dropout" in cls.defaults():  # It may be an argument of `build`, and no field.
            kinds.setdefault("dropout", {"affects": Affects.TRAINING})
        names = set()
        for name, kind in kinds.items():
            is_wanted = not affects or kind.get("affects", Affects.WEIGHTS) in affects
            if is_wanted and inherited in (None, kind.get("inherited", True)):
                names.add(name)
        return frozenset(names)

    @property
    def context_window(self) -> int | None:
        """The most tokens that the model should look back on, if there is a limit."""
        return self.network.max_positions or self.settings.get("n_positions")

    # The network and its weights.

    def build(self, network_class: Callable[..., Network], **settings: Any) -> None:
        """Make the network as `network_class(vocab_size=..., **settings)`, and record these settings."""
        self._build_settings = dict(settings)
        if self._turns_dropout_off():
            settings["dropout"] = 0.0
        self._assemble(functools.partial(network_class, vocab_size=self.vocab_size, **settings))

    def _turns_dropout_off(self) -> bool:
        dropout = (self.config.to_dict() | self._build_settings).get("dropout")
        if not dropout or self.objective.uses_dropout:
            return False
        name = type(self.objective).__name__
        warnings.warn(f"{name} trains without dropout, so the model's {dropout} is off.", stacklevel=3)
        return True

    def _assemble(self, make_network: Callable[[], Network]) -> None:
        """Make the network, its adapters and the objective's modules. Under `filling.empty()` they get no values."""
        # Lightning would search the stack for the constructors' arguments, and a new generator's frame has no caller.
        no_stack = (_ for _ in range(0)).gi_frame  # type: ignore[attr-defined]
        self.save_hyperparameters(frame=no_stack)  # Only what a LightningCLI hands down, such as the class's path.
        self.save_hyperparameters(self.settings, frame=no_stack)
        with torch.device("meta"):
            self.network = make_network()
            for layer in self.network.modules():
                if isinstance(layer, nn.Dropout) and not self.objective.uses_dropout:
                    layer.p = 0.0  # transformers' models have no one setting for it.
            if self.config.lora_rank:
                lora.apply_lora(self.network, self.config)
        for name, module in self.objective.extra_modules(self).items():
            if name in self.objective.unsaved_modules:
                add_unsaved(self, name, module)
            else:
                self.add_module(name, module)
        self.network.grad_cp = self.config.grad_cp
        if not stays_empty():
            self.materialize()

    def initial_tensor(self, name: str, shape: torch.Size) -> Tensor:
        """One whole tensor of the network, on the CPU: from `source`, else from the seed and the name alone."""
        if name.endswith(lora.ROW_SCALE):
            matrix = name.removesuffix(lora.ROW_SCALE) + ".weight"
            return lora.row_scale(self.initial_tensor(matrix, whole_shape(self.network.get_parameter(matrix))))
        if name.endswith(quantizing.NF4_NAMES):
            return self._initial_nf4(name)
        if lora.is_adapter(name):
            return seeded_value(lora.initial_value, self.seed, name, shape)
        name = lora.plain_name(name)
        if self.source is not None and name in self.source:
            return self.source[name]
        return seeded_value(self.network.initial_value, self.seed, name, shape)

    def _initial_nf4(self, name: str) -> Tensor:
        owner = name.rpartition(".")[0]
        layer: Any = self.network.get_submodule(owner)
        matrix = lora.plain_name(f"{owner}.weight")
        adapter = (self.earlier_stages or {}).get("adapter")
        earlier = (*adapter["pairs"][matrix], adapter["scale"]) if adapter and matrix in adapter["pairs"] else None
        return quantizing.initial_value(layer, name, lambda: self.initial_tensor(matrix, layer.shape), earlier)

    def networks(self) -> list[tuple[Network, Values]]:
        """Every network in this module, such as a frozen teacher's, with the source of its first values."""
        found: list[tuple[Network, Values]] = []
        parts = list(self.children())
        for part in parts:
            if isinstance(part, LanguageModel):
                found += part.networks()
            elif not isinstance(part, Network):
                parts += part.children()
            elif isinstance(self.network, type(part)):  # The model's own network, or a copy such as a reference.
                found.append((part, self.initial_tensor))
            else:
                found.append((part, functools.partial(seeded_value, part.initial_value, self.seed)))
        return found

    def constant_networks(self) -> list[Network]:
        """The networks whose frozen weights stay as they are through training. Any others' may be a moving average."""
        found = [self.network] if self.config.lora_rank or self.settings.get("state_tuning") else []
        for name, child in self.named_children():
            if name in self.objective.constant_modules:
                found += [part for part in child.modules() if isinstance(part, Network)]
        return found

    def own_weights(self) -> dict[str, nn.Parameter]:
        """The trainable parameters that a subclass keeps outside its networks."""
        prefixes = self._network_prefixes()
        named = self.named_parameters()
        return {name: weight for name, weight in named if weight.requires_grad and not name.startswith(prefixes)}

    def _own_tensors(self) -> dict[str, Tensor]:
        """`own_weights`, the buffers of the modules that hold them, and the buffers of this module itself."""
        tensors: dict[str, Tensor] = dict(self.own_weights())
        owners = {name.partition(".")[0] for name in tensors}
        prefixes = self._network_prefixes()
        for name, buffer in self.named_buffers():
            if ("." not in name or name.partition(".")[0] in owners) and not name.startswith(prefixes):
                tensors[name] = buffer
        return tensors

    def _network_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{name}." for name, part in self.named_modules() if isinstance(part, Network))

    def materialize(self) -> None:
        """Give a value to every tensor that is still on the meta device."""
        self._load_own_weights()
        for network, value_of in self.networks():
            materialize(network, value_of)
        for name, weight in self.named_parameters():
            if weight.is_meta:
                raise UserError(
                    f"{name} has no value, since it was built on the meta device. "
                    "Build this model under lm_modules.models.filling.empty(), which empties only its networks."
                )

    def _load_own_weights(self) -> None:
        if self.source is None or self._own_weights_loaded:  # By a second call, they may have been trained.
            return
        self._own_weights_loaded = True
        for name, tensor in self._own_tensors().items():
            if OWN + name in self.source:
                tensor.detach().copy_(self.source[OWN + name])
        # Some of torch's functions make a real tensor on the meta device too.
        for network, value_of in self.networks():
            for name, tensor in network.state_dict(keep_vars=True).items():
                if not tensor.is_meta and value_of == self.initial_tensor and lora.plain_name(name) in self.source:
                    tensor.detach().copy_(value_of(name, tensor.shape))

    # Computing.

    def forward(self, tokens: Tensor, state: State | None = None, positions: Tensor | None = None) -> Tensor:
        """Logits [batch, time, vocab] for tokens [batch, time].

        A `state` continues from earlier calls. `positions` are position ids, by default those of the current batch.
        """
        return self.network(tokens, state=state, positions=positions)

    def log_probs(
        self, inputs: Tensor, targets: Tensor, state: State | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Each target's log-probability, [batch, time], and 0 where it is masked. It never holds all the logits."""
        return -self.network(inputs, targets, state, positions=positions, per_token=True).loss

    def loss(self, batch: Batch) -> Scores:
        """The objective, summed over what counts in the batch. An override runs in the batch's context too."""
        return self._objective_loss(Batch.of(batch))

    @in_batch_context
    def _objective_loss(self, batch: Batch) -> Scores:
        return self.objective.loss(self, batch)

    @property
    def reports_likelihood(self) -> bool:
        return type(self).loss is LanguageModel.loss and self.objective.reports_likelihood

    @property
    def best_metric(self) -> tuple[str, str]:
        """What `best.ckpt` goes by, unless the callback is told otherwise."""
        return self.objective.best_metric

    @property
    def batches_hold_all_tokens(self) -> bool:
        """False if it trains on what it samples, so that the batches' tokens say nothing of its work."""
        return self.objective.data_form != "prompts"

    def new_state(self) -> State:
        """The state before the first token: an empty KV cache, or the first recurrent state."""
        return State()

    def flops_per_token(self, ctx_len: int) -> int:
        """Training operations: 6 for each weight in a matmul (4 if it is frozen), and those of attention."""
        flops = self.network.attention_flops(ctx_len)
        packed = quantizing.packed_shapes(self.network)
        for weight in [self.network.head.weight, *self.network.blocks.parameters()]:
            shape = packed.get(weight, whole_shape(weight))
            if sum(size > 1 for size in shape) > 1:
                flops += shape.numel() * (6 if weight.requires_grad else 4)
        return flops

    # Lightning's hooks.

    def _setup(self, stage: str) -> None:
        trainer = self.trainer
        self._restore_weights()  # An exception may have kept the last Trainer from it.
        if not self.tokenizer_record:
            self._take_tokenizer()
        self.objective.check_model(self)
        self.objective.setup(trainer)
        if self.config.frozen_dtype == "bfloat16" and not str(trainer.precision).startswith("bf16"):
            raise UserError(f"frozen_dtype bfloat16 needs --trainer.precision bf16-mixed, not {trainer.precision}.")
        replica = trainer.distributed_sampler_kwargs
        if stage == "fit" and replica:
            # Every rank fills its share of the same weights, and each replica draws its own dropout.
            for model in self.modules():
                if isinstance(model, LanguageModel):
                    model.seed = trainer.strategy.broadcast(model.seed)
            torch.manual_seed(self.seed + replica["rank"])

    def _take_tokenizer(self) -> None:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        self.tokenizer_record = getattr(datamodule, "tokenizer_record", None) or self.tokenizer_record

    def configure_model(self) -> None:
        """Materialise, shard, cast and compile the networks."""
        try:
            strategy = self.trainer.strategy
        except RuntimeError:  # `load_from_checkpoint` configures a model that has no Trainer.
            strategy = None
        self._load_own_weights()
        if strategy is not None and hasattr(strategy, "place_model"):  # Ours give each rank its part as they fill it.
            strategy.place_model(self)
        elif isinstance(strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            ours = "deepspeed.DeepSpeed" if isinstance(strategy, DeepSpeedStrategy) else "fsdp.FSDP"
            raise UserError(
                f"Lightning's {type(strategy).__name__} can give this model wrong gradients. "
                f"Pass the Trainer an instance of lm_modules.strategies.{ours}."
            )
        self.materialize()
        # FSDP and DeepSpeed cast the weights themselves.
        if strategy is not None and not hasattr(strategy, "place_model") and self._cast_weights is None:
            dtype = COMPUTE_TYPES.get(strategy.precision_plugin.precision)
            if dtype is not None:
                self._cast_weights = CastWeights(self.constant_networks(), dtype)
        if self.config.compile:
            compile_blocks(self.network, self.ctx_len)

    def _restore_weights(self, only_if_trained: bool = False) -> None:
        if self._cast_weights is not None and not (only_if_trained and self._cast_weights.are_frozen()):
            self._cast_weights.restore()
            self._cast_weights = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if not isinstance(self.trainer.strategy, OwnsGradients):  # DeepSpeed's optimiser keeps a float32 copy.
            for dtype in {weight.dtype for weight in self.parameters() if weight.requires_grad}:
                check_trained_dtype(dtype, self.config)
        # In fp16, a fused AdamW skips an update that has overflowed without a wait. `StepHooks` unscales for it.
        trainer = self.trainer
        fused = getattr(trainer.precision_plugin, "scaler", None) is None
        if self.device.type == "cuda" and self.config.optimizer == "adamw" and not fused:
            is_our_step = type(self).training_step is Steps.training_step  # Another may skip an update.
            is_sharded = hasattr(trainer.strategy, "place_model")
            fused = is_our_step and not is_sharded and trainer.gradient_clip_algorithm != "value"
            self._unscales_gradients = fused
        others = [(name, weight) for name, weight in self.named_parameters() if not name.startswith("network.")]
        return build_optimizer(self.network, self.config, fused, self.learning_rate, others)

    def cpu(self) -> "LanguageModel":
        """Lightning calls this after any error. On a model that is still empty, it would fail and hide that error."""
        return self if any(weight.is_meta for weight in self.parameters()) else super().cpu()

    # Checkpoints.

    def plain_weights(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This module's state dict under the network's own names, with any adapters merged in.

        A subclass's trained tensors are kept under `own.`. A second model, such as a teacher, is left out.
        """
        own = {OWN + name: state_dict[name] for name in self._own_tensors() if name in state_dict}
        tensors = {name.removeprefix("network."): x for name, x in state_dict.items() if name.startswith("network.")}
        tensors = tensors or dict(state_dict)  # They may have the network's names already.
        if {torch.float32} < {x.dtype for x in tensors.values() if x.is_floating_point()}:  # Frozen ones may be cast.
            tensors |= {name: tensor.float() for name, tensor in tensors.items() if tensor.is_floating_point()}
        if self.config.lora_rank:
            tensors = dict(lora.merged(self.network, tensors, self.config.lora_alpha / self.config.lora_rank))
        return self.spec.converter.to_flat(self.settings, tensors | own) | self.constant_tensors()

    def constant_tensors(self) -> dict[str, Tensor]:
        """The tensors that checkpoints hold beside the module's own state. They never change."""
        return {PASSTHROUGH + name: tensor for name, tensor in self.passthrough.items()}

    def record(self) -> dict[str, Any]:
        """All that is needed beside the weights to rebuild and use this model, as plain data."""
        return {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture,
            "settings": self.shareable_settings(),
            "own_settings": [name for name in self._arguments if name not in self._build_settings],
            "own_weights": list(self.own_weights()),
            "tokenizer": self.tokenizer_record,
            "generation": self.generation,
        }

    def _add_record(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = self.record()
        if self.passthrough and "state_dict" in checkpoint:
            checkpoint["state_dict"].update(self.constant_tensors())
        if self.earlier_stages:
            checkpoint[STAGES_KEY] = self.earlier_stages
        arguments = {**self.hparams, **self.shareable_settings()}  # What `load_from_checkpoint` gives the class.
        if not isinstance(arguments["objective"], str):  # Only the caller can give an objective that is an object.
            del arguments["objective"]
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = arguments

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._add_record(checkpoint)  # Lightning calls no callback when it saves the weights alone.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = checkpoint.get(RECORD_KEY, {})
        version = record.get("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise UserError(
                f"This checkpoint has format version {version}, and this lm-modules reads up to {FORMAT_VERSION}. "
                "Upgrade lm-modules."
            )
        self.objective.check_checkpoint(record.get("settings", {}).get("objective"))
        for name in [name for name in checkpoint.get("state_dict", ()) if name.startswith(PASSTHROUGH)]:
            self.passthrough.setdefault(name.removeprefix(PASSTHROUGH), checkpoint["state_dict"].pop(name).cpu())
        self.tokenizer_record = self.tokenizer_record or record.get("tokenizer")
        self.earlier_stages = checkpoint.get(STAGES_KEY, self.earlier_stages)  # Its frozen weights replace ours.
        self.generation = self.generation or record.get("generation") or {}
