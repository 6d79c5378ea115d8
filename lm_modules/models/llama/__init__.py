"""LLaMA: RoPE, RMSNorm, SwiGLU and grouped-query attention."""

from ..module import LanguageModel
from ..spec import ModelSpec, ParallelPlan
from .config import LLaMAConfig
from .convert import LLaMAConverter
from .model import LLaMANetwork

# Splitting the first projections by output and the last by input leaves one all-reduce a sublayer, in each direction.
PARALLEL_PLAN = ParallelPlan(
    colwise=("att.query", "att.key", "att.value", "ffn.gate", "ffn.up"),
    rowwise=("att.output", "ffn.down"),
    head_norms=("att.query_norm", "att.key_norm"),
    divisible=("n_kv_head", "n_ffn"),
    shared_inputs=("att", "ffn"),
)


class LLaMA(LanguageModel):
    """LLaMA 1 to 3, Qwen2, Qwen3 and Mistral, with lit-llama's defaults and initial values."""

    spec = ModelSpec("llama", LLaMAConfig, LLaMANetwork, LLaMAConverter(), PARALLEL_PLAN)
