import pytest

from headrace.config.engine import EngineConfig
from headrace.config.speculation import check_speculation, read_speculation
from headrace.errors import StartupError


def read(**entries):
    check_speculation(config := EngineConfig(model="m", speculative_config=entries))
    return read_speculation(config)


@pytest.mark.parametrize(
    ("entries", "method", "drafts"),
    [
        ({"method": "suffix"}, "suffix", 24),
        ({"method": "suffix", "suffix_decoding_max_tree_depth": 8, "model": None}, "suffix", 8),
        ({"model": "ngram", "num_speculative_tokens": 2}, "ngram", 2),
        ({"model": "org/small"}, "draft_model", 3),
        ({"model": "org/EAGLE3-LLaMA3.1-Instruct-8B"}, "eagle3", 3),
        ({"method": "deepseek_mtp", "num_speculative_tokens": 1}, "mtp", 1),
    ],
)
def test_the_method_and_the_length_have_defaults(entries, method, drafts):
    settings = read(**entries)
    assert (settings.method, settings.num_speculative_tokens) == (method, drafts)


def test_one_bound_of_a_lookup_stands_for_both():
    for key in ("prompt_lookup_min", "prompt_lookup_max"):
        settings = read(method="ngram", **{key: 3})
        assert settings.prompt_lookup_min == settings.prompt_lookup_max == 3


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"num_speculative_tokens": 3}, "needs a method or a model"),
        ({"method": "medusa"}, "method='medusa' is not valid: choose one of ngram, suffix"),
        ({"method": ["ngram"]}, "choose one of"),
        ({"method": "ngram", "num_speculative_token": 3}, "Did you mean num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens=0 is not valid"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "is above"),
        ({"method": "suffix", "prompt_lookup_max": 2}, "does not apply to the method suffix"),
        ({"method": "suffix", "model": "org/small"}, "model does not apply"),
        ({"method": "draft_model"}, "needs a model"),
        ({"model": "org/small", "draft_tensor_parallel_size": 2}, "differs from"),
    ],
)
def test_a_bad_entry_is_refused_by_name(entries, cause):
    with pytest.raises(StartupError, match=cause):
        read(**entries)
