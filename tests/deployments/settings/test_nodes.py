"""`--nodes`, and where the ranks go on them."""

import pytest

from deployments.settings.sizing.nodes import Nodes
from deployments.settings.sizing.placement import place
from deployments.settings.sizing.quantization import Quantization
from thinkserve.cli import main


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2x8xH100", "2x8xH100"),
        ("8xh200", "1x8xH200"),
        (" 2 \N{MULTIPLICATION SIGN} 8 X a100-40gb", "2x8xA100-40GB"),
        ("2x8xA100-80GB", "2x8xA100"),
    ],
)
def test_nodes_are_read_as_people_write_them(text, meant):
    assert str(Nodes.parse(text)) == meant


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *((text, "such as 2x8xH100") for text in ("", "2", "2x8", "H100", "1.5x8xH100", "2x8x")),
        ("2x8xH100,1x8xA100", "such as 2x8xH100"),
        ("0x8xH100", "1 to 1024 nodes"),
        ("2x0xH100", "GPUs on a node"),
        ("2x8xH1000", "H1000 is not a known GPU. Choose from A10"),
    ],
)
def test_bad_nodes_are_refused_with_the_reason(text, reason, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--dry-run", "--nodes", text])
    assert reason in capsys.readouterr().err


def test_nodes_without_a_dry_run_start_nothing(capsys):
    assert main(["serve", "--nodes", "2x8xH100"]) == 2
    assert "Add --dry-run" in capsys.readouterr().err


def test_ranks_that_span_nodes_take_an_equal_share_of_the_emptiest():
    placed = place([[8], [8], [8]], Nodes.parse("3x8xH100"), nnodes=2)
    assert [each.shares for each in placed] == [
        ((0, range(4)), (1, range(4))),
        ((0, range(4, 8)), (2, range(4))),
        ((1, range(4, 8)), (2, range(4, 8))),
    ]


def test_ranks_fill_one_node_before_the_next():
    placed = place([[4, 4, 4], [2]], Nodes.parse("2x8xH100"))
    assert [(each.group, each.rank, *each.shares) for each in placed] == [
        (0, 0, (0, range(4))),
        (0, 1, (0, range(4, 8))),
        (0, 2, (1, range(4))),
        (1, 0, (1, range(4, 6))),
    ]


@pytest.mark.parametrize(
    ("groups", "reason"),
    [
        ([[16]], "A rank needs 16 GPUs"),
        ([[8]] * 3, "need 24 GPUs in all"),
        ([[3]] * 5, "holds 2 rank"),
    ],
)
def test_ranks_that_cannot_be_placed_get_the_reason(groups, reason):
    with pytest.raises(ValueError, match=reason):
        place(groups, Nodes.parse("2x8xH100"))


def test_a_quantized_weight_counts_its_share_of_the_scales():
    scheme = {"num_bits": 4, "group_size": 128, "type": "int", "symmetric": True}
    groups = {"config_groups": {"group_0": {"weights": scheme}}, "ignore": ["re:.*mlp.gate$"]}
    packed = Quantization.of({"quant_method": "compressed-tensors", **groups})
    assert packed.bits == 4 + 16 / 128
    assert packed.covers("model.layers.0.mlp.gate_proj.weight")
    assert not packed.covers("model.layers.0.mlp.gate.weight")

    exempt = {"modules_to_not_convert": ["model.layers.*.self_attn"]}
    gpt_oss = Quantization.of({"quant_method": "mxfp4", **exempt})
    assert not gpt_oss.covers("model.layers.3.self_attn.q_proj.weight")
    with pytest.raises(ValueError, match="does not state its bits"):
        Quantization.of({"quant_method": "novel"})
