"""The model and its local training: ordinary transformers and PEFT, with no fedsafe in it."""

import json
from pathlib import Path
from typing import Any

import peft
import transformers


def load_model(name: str) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(base, config)


def make_trainer(model: Any, data: Path, settings: Any, seed: int, scratch: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = data.read_text(encoding="utf-8").splitlines()
    arguments = transformers.TrainingArguments(
        scratch,
        max_steps=settings["steps"],
        per_device_train_batch_size=settings["batch-size"],
        learning_rate=settings["learning-rate"],
        lr_scheduler_type="constant",
        seed=seed,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[_encode(tokenizer, **json.loads(line)) for line in lines],
    )


def _encode(tokenizer: Any, instruction: str, response: str) -> dict[str, list[int]]:
    """Tokens in the chat template, with the loss on the response alone."""
    turn = [{"role": "user", "content": instruction}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    answer = [*tokenizer.encode(response, add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
