"""`headrace build-kernels` on the CPU. tests/platforms/gpu/test_compiler.py has the GPU's."""

import json

from headrace.cli import main
from headrace.platforms.cpu.native.build import build
from tests.checkpoints import SHAPE


def test_a_config_is_enough_to_fill_the_cache(tmp_path, monkeypatch, capsys):
    config = SHAPE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert main(["download-kernels", str(tmp_path), "--device=cpu", "--max-model-len=64"]) == 0
    assert "are in the cache" in capsys.readouterr().out
    built = set((tmp_path / "cache").rglob("*.so"))
    assert build("float32") in built


def test_a_folder_with_no_model_is_named(tmp_path, capsys):
    assert main(["build-kernels", str(tmp_path)]) == 1
    assert "has no config.json" in capsys.readouterr().err
