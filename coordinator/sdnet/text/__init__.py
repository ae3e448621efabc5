"""What prompts share across families: their syntax, the files that they name, and the tokenizers."""

from sdnet.text.files import find_lora, named_files
from sdnet.text.syntax import LoraTag, PromptError, extract_loras
from sdnet.text.tokenizer import tokenize

__all__ = ["LoraTag", "PromptError", "extract_loras", "find_lora", "named_files", "tokenize"]
