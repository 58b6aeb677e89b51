"""Generates text with a Hugging Face model.

python examples/generate.py "What is the capital of France?"
"""

import sys

import transformers

import devir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
chat = [{"role": "user", "content": " ".join(sys.argv[1:]) or "Explain what a compiler does."}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

generator = devir.compile_generator(model)
generator.generate(**prompt, max_new_tokens=100, streamer=streamer)
