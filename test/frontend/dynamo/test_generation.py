import re

import pytest
import torch
import transformers

from support.saved_programs import ROOT

pytestmark = pytest.mark.filterwarnings("error:devir runs")


def test_the_documented_recipe_stops_compiling(programs):
    page = (ROOT / "docs/guide/torch-compile.md").read_text("utf-8")
    exec(re.search(r"```python\n(def generator_for.*?)```", page, re.DOTALL)[1], recipe := {"torch": torch})
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, eos_token_id=None, pad_token_id=0)
    model, requests = transformers.LlamaForCausalLM(config).eval(), []
    for length, padding, new in [(5, 0, 3), (9, 0, 4), (12, 3, 2), (3, 1, 6), (20, 0, 3), (7, 2, 5)]:
        ids = torch.randint(3, 64, (2, length))
        ids[0, :padding] = 0
        options = {"attention_mask": (ids != 0).long(), "max_new_tokens": new}
        requests.append((ids, options, model.generate(ids, **options)))
    generate, counts = recipe["generator_for"](model, 32), []
    for ids, options, expected in requests:
        assert torch.equal(generate(ids, **options), expected)
        counts.append(len(programs))
    assert counts == [2, 3, 4, 4, 4, 4]
