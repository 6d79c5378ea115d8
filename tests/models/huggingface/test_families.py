"""Every causal family of transformers through the wrapper, against transformers and peft, and the manual's table."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lm_modules import HuggingFaceLM, load
from lm_modules.errors import UserError
from lm_modules.inference.generation import Request, run_requests
from lm_modules.inference.sampling import SamplingParams
from lm_modules.models import lora
from lm_modules.objectives.log_probs import completion_log_probs
from lm_modules.objectives.sampling import Completion
from lm_modules.weights.export import export_checkpoint
from lm_modules.weights.hf_folder import native_class
from lm_modules.weights.loading import open_weights
from tests.conftest import ROOT
from tests.weights.tiny import save_checkpoint
from tests.weights.tuning import trained

from .families import FAMILIES, LEFT_OUT, VOCAB, tiny_model

PEFT_MISREADS = ("laguna", "inkling2_text", "inkling2_loop_text")  # It renames a part of its own adapters too.
TOKENS = torch.randint(3, VOCAB, (2, 14), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:].masked_fill(torch.arange(13) < 2, -100)


def table():
    """For each family that the manual names: its class, and whether it packs, has the chunked loss and has a cache."""
    section = (ROOT / "docs/families.md").read_text()
    rows = {}
    for cells in (line.split("|")[1:-1] for line in section.splitlines() if re.match(r"\| .*`", line)):
        *_, families, runs_as, packs, chunked, cache = (cell.strip() for cell in cells)
        rows |= dict.fromkeys(re.findall("`(.*?)`", families), (runs_as.strip("`"), packs, chunked, cache))
    return rows


def row_of(family, network):
    words = {True: "yes", False: "no"}
    abilities = network.abilities.packs, not network.holds_logits, network.abilities.cache != "none"
    native = native_class(family)
    return (native.__name__, "yes", "yes", "yes") if native else ("HuggingFaceLM", *map(words.get, abilities))


@torch.no_grad()
def their_logits(model, tokens=INPUTS):
    return model(input_ids=tokens, use_cache=False).logits


def assert_close(found, wanted, what):
    torch.testing.assert_close(found.detach(), wanted, atol=1e-4, rtol=1e-5, msg=lambda text: f"{what}: {text}")


def check_gradients(model, reference):
    model.training_step((INPUTS, TARGETS)).backward()
    F.cross_entropy(reference(input_ids=INPUTS, use_cache=False).logits.mT, TARGETS).backward()
    ours = dict(model.network.model.named_parameters(remove_duplicate=False))
    wanted = {name: weight.grad for name, weight in reference.named_parameters() if weight.grad is not None}
    largest = max(gradient.norm() for gradient in wanted.values())
    for name, gradient in wanted.items():  # A key's bias, for one, has no gradient but rounding.
        assert (ours[name].grad - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6 * largest, name


def check_packing(model, reference):
    positions = torch.cat((torch.arange(4), torch.arange(9))).repeat(2, 1)
    if not model.network.separates_documents:
        with pytest.raises(UserError, match="data.pack"):
            model(INPUTS, positions=positions)
        return
    apart = torch.cat([their_logits(reference, part) for part in INPUTS.split([4, 9], 1)], 1)
    assert_close(model(INPUTS, positions=positions), apart, "packed")


def check_generation(model, reference):
    """Unequal prompts in one batch, of which one row ends early."""
    prompts = {(*TOKENS[0, :7].tolist(),): 4, (*TOKENS[1, :7].tolist(),): 2, (*TOKENS[1, 2:5].tolist(),): 4}
    requests = [Request(model, prompt, SamplingParams(count, temperature=0)) for prompt, count in prompts.items()]
    seen = {request: [] for request in requests}
    for request in requests:
        request.logits_processors.append(lambda _, logits, own=seen[request]: own.append(logits[0].clone()) or logits)
    list(run_requests(model, requests, batch_size=3))
    for request, logits in seen.items():
        for length, found in enumerate(logits, request.prompt_length):
            assert_close(found, their_logits(reference, torch.tensor([request.tokens[:length]]))[0, -1], "generation")
        assert len(logits) == request.params.max_tokens


def check_shared_prompts(model):
    """GRPO's gradient through the cache of two unequal prompts is that of whole rows."""
    prompts = [SimpleNamespace(ids=TOKENS[0, :6].tolist()), SimpleNamespace(ids=TOKENS[1, :3].tolist())]
    completions = [Completion(prompts[row // 2], TOKENS[row % 2, 6 + row : 13].tolist(), "", True) for row in range(3)]
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradient(shares):
        found = completion_log_probs(model.network, completions, 1.0, shares, torch.device("cpu"))
        total = (found.values * found.is_token * (1 + found.rows)).sum()
        parts = torch.autograd.grad(total, weights, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    if model.network.shares_prompts:
        wanted = gradient(False)
        assert (gradient(True) - wanted).norm() < 1e-4 * wanted.norm()


def export(checkpoint, format, out):
    weights = open_weights(checkpoint)
    export_checkpoint(weights, weights.meta_model(), format, out, None, None)
    return out


def check_lora_and_exports(folder, reference):
    from peft import PeftModel

    model = trained(load(folder / "base", HuggingFaceLM, lora_rank=2))
    assert "LoRA" in repr(model)
    model.training_step((INPUTS, TARGETS)).backward()
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert adapters and all(weight.grad is not None for weight in adapters.values())
    stacks = [name for name, weight in reference.named_parameters() if weight.ndim == 3 and ".experts." in name]
    assert len(stacks) <= sum(weight.ndim == 3 for name, weight in adapters.items() if name.endswith(lora.UP))
    with torch.no_grad():
        tuned = model(INPUTS)
    checkpoint = save_checkpoint(model, folder / "tuned.ckpt")

    merged = export(checkpoint, "hf", folder / "merged")
    assert load_file(merged / "model.safetensors").keys() == load_file(folder / "base/model.safetensors").keys()
    assert_close(their_logits(type(reference).from_pretrained(merged)), tuned, "hf")
    adapter = export(checkpoint, "peft", folder / "adapter")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        if reference.config.model_type not in PEFT_MISREADS:
            assert_close(their_logits(PeftModel.from_pretrained(reference, adapter)), tuned, "peft")
    assert_close(load(adapter, HuggingFaceLM)(INPUTS), tuned, "our own adapter")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in LEFT_OUT])
def test_family(tmp_path, family):
    reference = tiny_model(family)
    reference.save_pretrained(tmp_path / "base")
    if table().get(family, "")[:1] == ("Refused",):
        with pytest.raises(UserError, match="not a causal|no causal"):
            load(tmp_path / "base")
        return
    model = load(tmp_path / "base", HuggingFaceLM)
    assert not model.network.abilities.failure and type(reference).__name__ in repr(model)
    assert_close(model(INPUTS), their_logits(reference), "logits")
    check_gradients(model, reference)
    check_packing(model, reference)
    check_generation(model, reference)
    check_shared_prompts(model)
    check_lora_and_exports(tmp_path, reference)
    assert row_of(family, model.network) == table().get(family), "The family's row of docs/families.md"


def test_the_table_names_no_family_that_is_not_tested():
    assert not table().keys() - (set(FAMILIES) - set(LEFT_OUT))
