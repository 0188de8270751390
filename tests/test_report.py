"""The report, and the memory checks."""

import json

import pytest
import torch
from torch import nn

import loraga
from loraga.planning import memory
from tests import oracle, tiny


def test_the_report_has_the_gradient_s_singular_values(batches):
    model = tiny.initialised(estimator="exact")
    report = loraga.report(model)
    exact = oracle.gradients(tiny.llama(), oracle.factors(model), batches)
    assert [layer.name for layer in report.layers] == list(exact)
    for layer in report.layers:
        expected = torch.linalg.svdvals(exact[layer.name])[: 2 * tiny.RANK].tolist()
        assert layer.singular_values == pytest.approx(expected, rel=1e-4)
    host = report.memory["host"]
    assert host.estimator == sum(4 * gradient.numel() for gradient in exact.values())
    assert host.weights >= sum(p.nbytes for p in tiny.llama().parameters())
    assert host.peak == host.weights + host.estimator + host.other and report.seconds > 0


def test_the_report_as_a_table_as_data_and_as_a_plot(run, tmp_path):
    report = loraga.report(run)
    for text in (str(report), report._repr_html_()):
        assert "model.layers.1.mlp.down_proj" in text and "4 batches used, 0 skipped" in text
    assert json.loads(json.dumps(report.to_dict()))["layers"][0]["rank"] == tiny.RANK
    assert len(report.plot(tmp_path / "spectra.png").axes[0].lines) == 14
    assert (tmp_path / "spectra.png").read_bytes().startswith(b"\x89PNG")
    assert loraga.report(loraga.resume(tiny.llama(), tmp_path / "run")) == report


def test_no_report_without_an_init():
    with pytest.raises(loraga.LoraGAError, match="no report"):
        loraga.report(tiny.llama())


def test_an_exact_estimate_that_cannot_fit_is_refused_at_once():
    layer = nn.Linear(1, 1, bias=False)
    layer.in_features = layer.out_features = 2**20
    layer.weight = nn.Parameter(torch.zeros(()).expand(2**20, 2**20))  # 4 TiB that take no memory
    data = iter([torch.zeros(1)])
    with pytest.raises(
        loraga.LoraGAError, match=r'needs \d+\.\d GiB on the host.*estimator="streaming" \(\d'
    ):
        loraga.init(
            nn.Sequential(layer), data, lora_config=tiny.lora(target_modules=["0"]), estimator="exact"
        )
    assert list(data)


@pytest.mark.parametrize(
    ("listing", "mount", "names"),
    [
        ("0::/job/task", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/task",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_tightest_cgroup_limit_counts(listing, mount, names, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/other\n{listing}\n")
    for group, limit in (("job", "1000"), ("job/task", "max")):
        folder = tmp_path / "sys/fs/cgroup" / mount / group
        folder.mkdir(parents=True)
        (folder / names[0]).write_text(limit)
        (folder / names[1]).write_text("700")
        (folder / "memory.stat").write_text(f"anon 500\n{names[2]} 200\n")
    assert memory.cgroup_headroom(tmp_path) == 500
