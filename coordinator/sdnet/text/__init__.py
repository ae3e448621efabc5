"""From a prompt as people type it to what the UNet attends to.

text, tags = extract_loras(text)
prompt = parse_prompt(text, Inversions(folder, lambda path: load_embedding(path, model)))
encoded = encode_prompts(prompt, negative, model.text_encoders, session.encode_text)
"""

from sdnet.text.chunks import Prompt, parse_prompt
from sdnet.text.encode import EncodedPrompts, chunk_count, encode_prompts
from sdnet.text.files import Inversions, find_lora, named_files
from sdnet.text.syntax import LoraTag, PromptError, extract_loras
from sdnet.text.tokenizer import tokenize

__all__ = [
    "EncodedPrompts",
    "Inversions",
    "LoraTag",
    "Prompt",
    "PromptError",
    "chunk_count",
    "encode_prompts",
    "extract_loras",
    "find_lora",
    "named_files",
    "parse_prompt",
    "tokenize",
]
