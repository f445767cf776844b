"""Each format against what its own tool reads from the same file, and files that are wrong."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file

from headrace.errors import StartupError
from headrace.ops.layouts import tensors_of
from tests.checkpoints import edit_json
from tests.quant.loading import FIXTURES, NAMES, altered, load, open_packed, read_layouts
from tests.quant.write_fixtures import RECIPES, project

DOWN = "model.layers.0.mlp.down_proj"
ROTATION = {"config_groups": {"r": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


def group(**weights):
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load(folder, **settings)
    return str(caught.value)


def test_every_recipe_has_its_fixture():
    assert sorted(name for recipes in RECIPES.values() for name in recipes) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_those_that_the_tool_reads(name):
    expected = load_file(FIXTURES / name / "projections.safetensors")
    layouts = read_layouts(FIXTURES / name)
    assert layouts.keys() == expected.keys()
    for key, layout in layouts.items():
        # Tools round their weights to bfloat16, which comes to 0.002 of the spread.
        error = project(layout.dequantize()) - expected[key]
        assert error.abs().max() < 0.015 * expected[key].std()
        assert all(tensor.is_contiguous() for tensor in tensors_of(layout).values())


@pytest.mark.parametrize(
    ("name", "method"),
    [("ct-fp8-tensor", "fp8"), ("ct-fp8-channel", "fbgemm_fp8"), ("ct-mxfp8", "mxfp8")],
)
def test_the_plain_fp8_methods_read_the_same_tensors_alike(name, method, tmp_path):
    """No tool here writes these methods, whose tensors have compressed-tensors' names."""
    layouts = read_layouts(altered(name, tmp_path, quant_method=method))
    expected = read_layouts(FIXTURES / name)
    assert layouts.keys() == expected.keys()
    assert all(layouts[key].dequantize().equal(expected[key].dequantize()) for key in expected)


@pytest.mark.parametrize(
    ("name", "element", "rounds_inputs", "extras"),
    [
        ("ct-w8a8", "int8", True, ""),
        ("ct-w8a16", "int8", False, "zeros"),
        ("ct-fp8-channel", "fp8", True, ""),
        ("modelopt-fp8-block", "fp8", False, ""),
        ("modelopt-nvfp4", "fp4", True, "row_scales"),
        ("torchao-w8a8", "int8", True, ""),
        ("torchao-int4", "int4", False, "zeros"),
        ("auto-round", "int4", False, ""),
        ("gptq-act-order", "int4", False, "zeros order"),
    ],
)
def test_the_layout_is_the_narrowest_that_holds_it(name, element, rounds_inputs, extras):
    layout = read_layouts(FIXTURES / name)[f"{DOWN}.weight"]
    assert (layout.element, layout.rounds_inputs) == (element, rounds_inputs)
    assert tensors_of(layout).keys() == {"codes", "scales", *extras.split()}


@pytest.mark.parametrize("name", NAMES)
def test_no_part_of_a_matrix_can_go_missing_or_be_cut_short(name):
    packed = open_packed(FIXTURES / name)
    files, stored = packed.files, next(iter(packed.matrices.values()))
    shape, read_stored = packed.format.shape(stored), files.read_stored
    for key in [stored.key(part) for part in packed.format.parts if part in stored]:
        whole = files.shapes.pop(key)
        if not (key.endswith("g_idx") and name != "gptq-act-order"):  # it then says nothing
            assert packed.format.holds(stored)
            with pytest.raises(StartupError, match=f"{stored.module}.* is missing"):
                packed.read_matrix(stored.name, shape, ())
        if whole and whole[0] > 2:
            files.shapes[key] = (whole[0] - 1, *whole[1:])
            files.read_stored = lambda n, key=key: (
                read_stored(n)[:-1] if n == key else read_stored(n)
            )
            with pytest.raises(StartupError, match=stored.module):
                packed.read_matrix(stored.name, shape, ())
        files.shapes[key], files.read_stored = whole, read_stored


def put(part, change):
    return lambda held: held.update({f"{DOWN}.{part}": change(held.get(f"{DOWN}.{part}"))})


@pytest.mark.parametrize(
    ("name", "edit", "says"),
    [
        ("awq", put("scales", lambda t: t / 0), f"{DOWN}.scales holds a scale that is not"),
        ("ct-mxfp4", put("weight_scale", lambda t: t | 255), "weight_scale holds a scale that"),
        ("ct-nvfp4", put("weight_global_scale", torch.zeros_like), "weight_global_scale is zero"),
        ("ct-fp8-channel", put("weight", lambda t: t.to(torch.float8_e5m2)), "as float8_e5m2"),
        ("ct-fp8-channel", put("weight", lambda t: t.float()), "weight is stored as float32"),
        ("ct-fp8-channel", put("weight_zero_point", lambda _: torch.ones(64, 1)), "shifts"),
        ("gptq-act-order", put("g_idx", torch.zeros_like), "g_idx does not put the inputs in"),
        ("torchao-int4", put("_weight_qdata", lambda t: t * 4), "does not fit in 4 bits"),
        ("modelopt-int8", put("pre_quant_scale", lambda _: torch.ones(96)), "pre_quant_scale"),
        ("modelopt-mxfp4", put("weight_scale_2", lambda _: torch.ones(1)), "weight_scale_2"),
        ("torchao-int4", put("_weight_zero_point", lambda t: t + 40), "point holds a value that"),
        ("awq", put("bias", lambda _: torch.ones(64)), f"holds {DOWN}.bias"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(name, edit, says, tmp_path):
    assert says in refusal(altered(name, tmp_path, edit))


@pytest.mark.parametrize(
    ("name", "entries", "says"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("awq", {"quant_method": None}, "quant_method None"),
        ("awq", {"version": "GEMV"}, "AWQ packed for gemv"),
        ("awq", {"group_size": 64}, "scales has shape [2, 64], where [1, 64] is expected"),
        ("gptq-v2", {"bits": 3}, "bits"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "repacked for marlin"),
        ("auto-round", {"packing_format": "auto_round:llm_compressor"}, "auto-round's packing"),
        ("fp8-block-e8m0", {"weight_block_size": [128, 128]}, "weight_scale_inv has shape [4, 2]"),
        ("fp8-block-e8m0", {"weight_block_size": [0, 1]}, "weight_block_size"),
        ("ct-w4a16", {"format": "marlin-24"}, "format marlin-24"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-w4a16", {"transform_config": ROTATION}, "rotates activations"),
        ("ct-w4a16", group(num_bits=3), "3 bits a weight"),
        ("ct-w8a8", group(num_bits=4), "weight holds a value that does not fit in 4 bits"),
        ("ct-w4a16", {"config_groups": {}}, "belongs to none of the config_groups"),
    ],
    ids=str,
)
def test_a_variant_that_is_not_read_is_refused(name, entries, says, tmp_path):
    assert says in refusal(altered(name, tmp_path, **entries))


def test_a_quantized_file_is_refused_under_a_config_that_does_not_say_so(tmp_path):
    edit_json(altered("ct-w8a8", tmp_path) / "config.json", drop=["quantization_config"])
    assert "q_proj.weight is stored as I8" in refusal(tmp_path)


def test_a_torchao_class_that_is_not_read_is_refused():
    packed = open_packed(FIXTURES / "torchao-int4")
    name, metadata = f"{DOWN}.weight", packed.files.metadata
    metadata[name] = metadata[name].replace("IntxUnpackedToInt8Tensor", "Int4Tensor")
    with pytest.raises(StartupError, match="_weight_qdata belongs to TorchAO's Int4Tensor"):
        packed.read_matrix(name, (64, 96), ())


def test_modelopt_is_recognized_from_its_own_file_alone(tmp_path):
    edit_json(altered("modelopt-nvfp4", tmp_path) / "config.json", drop=["quantization_config"])
    assert len(read_layouts(tmp_path)) == 7
    edit_json(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "W4A16_AWQ"})
    assert "ModelOpt's W4A16_AWQ" in refusal(tmp_path)


@pytest.mark.parametrize(("first", "second"), [("ct-w8a8", "ct-nvfp4"), ("gptq-int8", "gptq-v2")])
def test_modules_may_be_quantized_in_different_ways(first, second, tmp_path):
    def swap(held):
        for key in [key for key in held if key.startswith(DOWN)]:
            del held[key]
        held |= {key: tensor for key, tensor in other.items() if key.startswith(DOWN)}

    other = load_file(FIXTURES / second / "model.safetensors")
    own, theirs = (
        json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]
        for name in (first, second)
    )
    if "config_groups" in own:
        named = theirs["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"]}
        entries = {"config_groups": own["config_groups"] | {"group_1": named}}
    else:
        other[f"{DOWN}.qzeros"] = other[f"{DOWN}.qzeros"] - 0x11111111
        entries = {"dynamic": {"+:.*down_proj": {"bits": 4}}}
    expected = read_layouts(FIXTURES / first)
    expected[f"{DOWN}.weight"] = read_layouts(FIXTURES / second)[f"{DOWN}.weight"]
    found = read_layouts(altered(first, tmp_path, swap, **entries))
    assert all(found[key].dequantize().equal(expected[key].dequantize()) for key in expected)


def test_a_module_that_no_group_names_takes_that_of_its_class(tmp_path):
    named = {"targets": ["re:.*experts"], "weights": {"num_bits": 4}}
    by_class = {"targets": ["Linear"], "weights": {}, "input_activations": {}}
    groups = {"first": named | {"weights": {}}, "second": named, "third": by_class}
    found = read_layouts(altered("ct-w8a8", tmp_path, config_groups=groups))[f"{DOWN}.weight"]
    assert found.rounds_inputs
    assert found.codes.equal(read_layouts(FIXTURES / "ct-w8a8")[f"{DOWN}.weight"].codes)


@pytest.mark.parametrize("word", [0, 0x88888888 - 2**32])
def test_a_symmetric_matrix_is_centred_whatever_stands_in_for_its_zero_points(word, tmp_path):
    folder = altered("auto-round", tmp_path, put("qzeros", lambda t: torch.full_like(t, word)))
    found, expected = (read_layouts(f)[f"{DOWN}.weight"] for f in (folder, FIXTURES / "auto-round"))
    assert found.dequantize().equal(expected.dequantize())


def test_auto_rounds_own_packing_is_gptqmodels(tmp_path):
    own = read_layouts(altered("auto-round-v2", tmp_path, packing_format="auto_round"))
    expected = read_layouts(FIXTURES / "auto-round-v2")
    assert all(own[key].dequantize().equal(expected[key].dequantize()) for key in expected)


def test_a_bias_of_zeros_that_the_architecture_lacks_is_passed_over(tmp_path):
    assert load(altered("gptq-v2", tmp_path, put("bias", lambda _: torch.zeros(64))))


@pytest.mark.parametrize("name", ["ct-fp8-tensor", "modelopt-fp8"])
def test_the_log_says_which_scales_are_not_used(name, caplog):
    with caplog.at_level(logging.INFO, "headrace"):
        load(FIXTURES / name)
    assert "7 static input scales" in caplog.text
    assert "2 KV cache scales" in caplog.text


@pytest.mark.parametrize(
    ("name", "agrees", "differs"),
    [
        ("awq", "awq_marlin", "gptq"),
        ("gptq-v2", "gptq", "fp8"),
        ("ct-fp8-block", "fp8", "int4"),
        ("ct-w4a16", "compressed-tensors", "awq"),
        ("modelopt-nvfp4", "modelopt_fp4", "fp8"),
    ],
)
def test_a_named_method_must_agree_with_the_checkpoint(name, agrees, differs):
    assert load(FIXTURES / name, quantization=agrees)
    assert "does not agree with this checkpoint" in refusal(FIXTURES / name, quantization=differs)
