"""A stored tokenizer's chat template, for the harness, which hands rendered conversations back as plain text."""

from pathlib import Path

from mdlm_megatron.data.tokenizer import TokenizerInfo
from mdlm_megatron.data.tokenizer_setup import byte_backend
from mdlm_megatron.errors import UserError
from mdlm_megatron.vocabulary import Vocabulary

_CONTENT = "0a1b2c"


class Chat:
    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if TokenizerInfo.read(folder).kind == "bytes":
            self._tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_backend(), eos_token="<|endoftext|>")
        else:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stored = folder / "chat_template.jinja"
        self.template = stored.read_text(encoding="utf-8") if stored.is_file() else self._tokenizer.chat_template
        if not isinstance(self.template, str):
            raise UserError("the model's tokenizer has no chat template; leave out --chat")
        self._mask_id = vocabulary.mask_id
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _CONTENT}]
        self.end_of_turn = self._apply(turns).rpartition(_CONTENT)[2].strip()

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        return self._apply(
            messages, add_generation_prompt=add_generation_prompt, continue_final_message=not add_generation_prompt
        )

    def encode(self, text: str) -> list[int]:
        """Here, unlike in a corpus, text that spells a special token is that token."""
        tokens = list(self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
        if self._mask_id in tokens:
            raise UserError(f"a request spells the mask token, which --chat can't keep as text: {text[:80]!r}")
        return tokens

    def _apply(self, messages: list[dict[str, str]], **options: bool) -> str:
        from jinja2 import TemplateError

        try:
            return str(
                self._tokenizer.apply_chat_template(messages, chat_template=self.template, tokenize=False, **options)
            )
        except (TemplateError, ValueError) as error:
            raise UserError(f"the model's chat template fails on the task's messages: {error}") from None
