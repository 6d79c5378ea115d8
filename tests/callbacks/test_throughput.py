"""Throughput on a device of unknown speed. core/test_metrics.py has its speeds."""

from lm_modules.callbacks import Throughput
from lm_modules.callbacks.throughput import known_peak
from tests.callbacks.strangers import Bigram, fit, texts


def test_a_device_of_unknown_peak_speed_gets_no_utilisation(tmp_path):
    metrics = fit(tmp_path, [Throughput()], Bigram, texts, max_steps=2).callback_metrics
    assert set(metrics) == {"train/loss", "samples_per_s", "tokens_per_s", "peak_memory_gb"}
    assert 0.05 < metrics["peak_memory_gb"] < 100
    assert known_peak("NVIDIA H100 80GB HBM3", "bf16-mixed") == 989.4
    for name in ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA RTX A4000", "NVIDIA L40", "Tesla T4"):
        assert known_peak(name, "bf16-mixed") is None
    assert known_peak("NVIDIA H200", "64-true") is None
