"""llama.cpp through its C interface, for models of Llama's architecture."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

import numpy as np

from harness.engines.base import Exporting
from harness.workloads import MAX_LENGTH

_FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


class LlamaCpp(Exporting):
    title, packages, suffix = "llama.cpp", ("llama-cpp-python", "gguf"), "gguf"
    kinds = ("generation",)

    def export(self, path: Path) -> None:
        import gguf

        config, writer = self.model.config, gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("no_vocab")
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, parameter in self.model.named_parameters():
            weight = parameter.numpy()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
                halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
                weight = halves.swapaxes(1, 2).reshape(weight.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def narrow(self, float32: Path, path: Path) -> None:
        import llama_cpp

        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{_FORMATS[self.precision]}")
        if llama_cpp.llama_model_quantize(bytes(float32), bytes(path), ctypes.byref(settings)):
            raise RuntimeError("llama_model_quantize failed")

    @functools.cached_property
    def context(self) -> Any:
        import llama_cpp

        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(self.file()), llama_cpp.llama_model_default_params()
        )
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = MAX_LENGTH, self.threads, self.threads
        return llama_cpp.llama_init_from_model(model, settings)

    def generate(self, prompt: np.ndarray, count: int) -> None:
        self._forget()
        tokens = prompt.tolist()
        for _ in range(count):
            tokens = [int(self._feed(tokens).argmax())]

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        self._forget()
        return np.stack([self._feed([token]).copy() for token in tokens.tolist()])

    def _forget(self) -> None:
        import llama_cpp

        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

    def _feed(self, tokens: list[int]) -> np.ndarray:
        import llama_cpp

        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode failed with status {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self._vocabulary,))
