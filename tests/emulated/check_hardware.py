"""The emulated build against the installed one, on each variant that this CPU really has."""

import subprocess
import sys
from pathlib import Path

import kvpass.kernels.cpu._native as native
import pytest
import torch

from ops import OWN_FORMATS, WITH_ZERO_POINTS, Sequences, plain_step, random_matrix, run

HAS_TILES = "amx_tile" in Path("/proc/cpuinfo").read_text()
pytestmark = pytest.mark.xdist_group("hardware")


def results_of(variant):
    torch.manual_seed(0)
    results = []
    for tokens in (1, 13, 70):
        x = torch.randn(tokens, 600)
        dense = [torch.randn(50, 600).to(dtype) for dtype in (torch.bfloat16, torch.float16)]
        packed = [random_matrix(form, 50, 600) for form in (*OWN_FORMATS[::2], WITH_ZERO_POINTS)]
        # The last product's terms are denormals.
        for inputs, weight in [
            *((x, weight) for weight in dense + packed),
            (x * 2.0**-64, dense[0] * 2.0**-64),
        ]:
            given = {"x": inputs, "weights": [weight], "round_inputs": True}
            results.append(run(variant, "linear", 50, plain_step(tokens), **given))
    stack, chosen = torch.randn(3 * 40, 600).bfloat16(), torch.randint(3, (70, 2)).float()
    given = {"x": x, "weights": [stack], "chosen": chosen, "experts": 3, "gated": True, "round_inputs": True}
    results.append(run(variant, "expert_linear", 40, plain_step(70), 2, **given))
    for bits in (0, 4):
        sequences = Sequences([140], 1, 3, 64, 32, torch.bfloat16, rotary=True)
        pool = sequences.empty_pool(bits)
        for part in (range(139), range(139, 140)):
            results.append(sequences.natively(variant, [part], pool, scale=0.1, round_inputs=True))
    return results


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Each variant's results in the installed build. Where there are no tiles, their instructions trap."""
    file = tmp_path_factory.mktemp("hardware") / "results.pt"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # without sitecustomize.py
        patch.setenv("LD_PRELOAD", str(Path(native.__file__).with_name("libtile_traps.so")))
        subprocess.run([sys.executable, __file__, file], check=True)
    return torch.load(file, weights_only=True)


def assert_same_bits(variant, installed):
    if variant not in installed:
        pytest.skip("this CPU cannot run it")
    for emulated, real in zip(results_of(variant), installed[variant], strict=True):
        assert torch.equal(emulated.view(torch.int32), real.view(torch.int32))


@pytest.mark.parametrize("variant", [name for name in native.supported_variants() if name != "generic"])
def test_the_emulation_gives_the_bits_of_the_hardware(variant, installed):
    if variant == "amx" and not HAS_TILES:
        pytest.skip("this CPU has no tiles")
    assert_same_bits(variant, installed)


@pytest.mark.skipif(HAS_TILES, reason="they run on the hardware")
def test_the_optimised_tile_kernels_give_the_same_bits_when_their_instructions_are_trapped(installed):
    assert_same_bits("amx", installed)


if __name__ == "__main__":
    assert "emulated" not in Path(native.__file__).parts
    torch.save({variant: results_of(variant) for variant in native.supported_variants()}, sys.argv[1])
