"""`make gpu-check`, in its small mode."""

import pytest
import torch

from benchmarks import gpu_check, soundness
from benchmarks.gpu_speed import MASS_FORMS
from vit.fast import compiled
from vit.fast.modules import FastMlp
from vit.reducers.registry import REDUCERS


@pytest.fixture(autouse=True)
def _leave_no_graphs():
    yield
    torch.compiler.reset()
    compiled.can_compile.cache_clear()
    compiled.compiled.cache_clear()


def test_every_part_runs_and_reaches_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(soundness, "has_native_bf16", lambda device: False)  # Half the graphs.
    out = tmp_path / "found.md"
    assert gpu_check.main(["--small", f"--out={out}"]) == 0
    text = out.read_text()
    assert all(f"\n| {name} | " in text for name in REDUCERS)
    assert "| fp32, eager | fp32, compiled |" in text
    assert "resumed from steps [5]. Its weights equal" in text
    assert text.count("the goal of") == 8
    assert "| ToMe, deterministic |" in text
    assert "| As a channel of the keys |" in text


def test_both_timed_forms_of_mass_compute_the_same():
    (q, k, v), mass = torch.randn(3, 2, 2, 5, 16), 1 + 9 * torch.rand(2, 5)
    without, masked, in_a_channel = (form(q, k, v, mass) for form in MASS_FORMS.values())
    torch.testing.assert_close(in_a_channel, masked)
    assert not torch.allclose(without, masked, atol=0.01)


def test_a_wrong_result_and_a_crash_both_fail_it(tmp_path, monkeypatch):
    def crash(device):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(soundness, "VARIANTS", {"none": {}})
    monkeypatch.setattr(compiled, "compiled", lambda method: method)
    monkeypatch.setattr(FastMlp, "forward", lambda self, tokens: self.fc2(self.fc1(tokens)))
    monkeypatch.setattr(gpu_check, "kill_and_resume", crash)
    for timed in ("mass_in_attention", "throughput"):
        monkeypatch.setattr(gpu_check, timed, lambda *_: soundness.Finding("went on", True))
    out = tmp_path / "found.md"
    assert gpu_check.main(["--small", f"--out={out}"]) == 1
    text = out.read_text()
    assert "FAILED: Agreement with the CPU; A kill and a resume." in text
    assert "RuntimeError: out of memory" in text
    assert "went on" in text


def test_without_a_gpu_it_stops_at_once(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 2
    assert "torch finds no GPU" in capsys.readouterr().err
