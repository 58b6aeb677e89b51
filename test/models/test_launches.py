"""The launches and the memory that common models take on a GPU, in bfloat16."""

import copy

import pytest
import torch
import transformers as hf

import devir

GPU = "cuda:0"
MIB = 1 << 20
SIZES = {"hidden_size": 128, "intermediate_size": 200, "num_attention_heads": 4}
LLAMA = {**SIZES, "vocab_size": 99, "num_key_value_heads": 2, "use_cache": False}


@pytest.fixture(autouse=True)
def emulated():
    torch.manual_seed(0)
    with devir.emulate_cuda(), torch.no_grad():
        yield


def per_layer(program):
    """The launches from the first of the second layer's own to the first of the third's."""
    (section,) = program.explain()._sections
    modules = [event.module for event in section.events if event.kind == "kernel" and event.device == GPU]
    second, third = (next(at for at, name in enumerate(modules) if f".{n}." in name) for n in (1, 2))
    return third - second


def assert_as_accurate_as_eager(found, model, run):
    exact = run(copy.deepcopy(model).float())
    assert (found.float() - exact).norm() <= 1.5 * (run(model).float() - exact).norm()


@pytest.mark.parametrize(
    ("config", "example", "most"),
    [
        (hf.BertConfig(**SIZES, vocab_size=99, num_hidden_layers=3), torch.arange(38).view(2, 19), 7),
        (hf.ViTConfig(**SIZES, image_size=32, patch_size=8, num_hidden_layers=3), (2, 3, 32, 32), 7),
        (hf.LlamaConfig(**LLAMA, num_hidden_layers=3), torch.arange(37)[None], 9),
    ],
    ids=["bert", "vit", "llama"],
)
def test_launches_of_a_layer(config, example, most):
    model = hf.AutoModel.from_config(config).eval().bfloat16()
    x = example if torch.is_tensor(example) else torch.randn(example).bfloat16()
    program = devir.compile(model, (x,), device=GPU)
    assert per_layer(program) <= most
    assert_as_accurate_as_eager(program(x)[0], model, lambda model: model(x)[0])


def test_launches_of_a_layer_that_decodes():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, num_hidden_layers=3)).eval().bfloat16()
    generator, tokens = devir.compile_generator(model, max_length=512, device=GPU), torch.arange(20)[None]
    generator.generate(tokens[:, :-1], max_new_tokens=1)
    (found,) = generator.generate(
        tokens, max_new_tokens=1, return_dict_in_generate=True, output_logits=True
    ).logits
    assert_as_accurate_as_eager(found, model, lambda model: model(tokens).logits[:, -1])
    assert per_layer(generator["step"]) <= 7


def test_memory_of_a_layer_at_8192_tokens():
    smollm2 = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    model = hf.LlamaModel(hf.LlamaConfig(**{**LLAMA, **smollm2}, num_hidden_layers=1)).eval().bfloat16()
    program = devir.compile(model, (torch.zeros(1, 8192, dtype=torch.int64),), device=GPU)
    assert program.explain().devices[GPU].peak_bytes <= 200 * MIB


@pytest.mark.models
def test_memory_of_resnet_50_at_batch_64():
    model = hf.ResNetModel(hf.ResNetConfig()).eval().bfloat16()
    program = devir.compile(model, (torch.zeros(64, 3, 224, 224, dtype=torch.bfloat16),), device=GPU)
    assert program.explain().devices[GPU].peak_bytes <= 400 * MIB
