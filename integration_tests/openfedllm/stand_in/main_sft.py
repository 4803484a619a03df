"""A stand-in for OpenFedLLM's script: the same flags and calls, on today's libraries."""

import argparse
import json
from copy import deepcopy
from pathlib import Path

import peft
import transformers
from federated_learning import *  # noqa: F403

# ruff: noqa: F405

TEMPLATE = (
    "Below is an instruction that describes a task. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{} \n\n### Response: {}"
)

parser = argparse.ArgumentParser()
for name in ("model_name_or_path", "local_data_dir", "dataset_name", "output_dir", "fed_alg"):
    parser.add_argument(f"--{name}")
for name in ("num_rounds", "num_clients", "sample_clients", "max_steps", "batch_size"):
    parser.add_argument(f"--{name}", type=int)
parser.add_argument("--save_model_freq", type=int)
parser.add_argument("--learning_rate", type=float)
parser.add_argument("--use_peft", action="store_true")
parser.set_defaults(fedopt_tau=1e-3, fedopt_eta=1e-3, fedopt_beta1=0.9, fedopt_beta2=0.99)
script_args = fed_args = args = parser.parse_args()

lines = Path(args.local_data_dir, args.dataset_name, "train.jsonl").read_text().splitlines()
rows = [{"instruction": r["instruction"], "response": r["output"]} for r in map(json.loads, lines)]
local_datasets = split_dataset(args, args, rows)
counts = [len(shard) for shard in local_datasets]

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_name_or_path, pad_token="<unk>")
model = transformers.AutoModelForCausalLM.from_pretrained(args.model_name_or_path)
lora = peft.LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05, task_type="CAUSAL_LM")
model = peft.get_peft_model(model, lora)
global_dict = deepcopy(peft.get_peft_model_state_dict(model))
local_dict_list = [global_dict] * args.num_clients
proxy_dict, opt_proxy_dict = get_proxy_dict(args, global_dict)
global_auxiliary, auxiliary_model_list, deltas = get_auxiliary_dict(args, global_dict)


def as_texts(columns):
    pairs = zip(columns["instruction"], columns["response"], strict=True)
    return [TEMPLATE.format(*pair) + tokenizer.eos_token for pair in pairs]


def collate(rows):
    """Score what follows the last colon, which is the response."""
    batch = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    colons = batch["input_ids"] == tokenizer.convert_tokens_to_ids(":")
    batch["labels"][colons.flip(1).cumsum(1).flip(1) > 0] = -100
    return batch


for round in range(args.num_rounds):
    clients = get_clients_this_round(args, round)
    for client in clients:
        peft.set_peft_model_state_dict(model, global_dict)
        examples = get_dataset_this_round(local_datasets[client], round, args, args)
        settings = transformers.TrainingArguments(
            output_dir=args.output_dir,
            max_steps=args.max_steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            lr_scheduler_type="constant",
            report_to="none",
        )
        trainer = get_fed_local_sft_trainer(
            *(args, args, model, tokenizer, settings, examples, as_texts, collate, global_dict),
            local_auxiliary=auxiliary_model_list[client],
            global_auxiliary=global_auxiliary,
        )
        trainer.train()
        if args.fed_alg == "scaffold":
            auxiliary_model_list[client], deltas[client] = trainer.get_auxiliary_param()
        local_dict_list[client] = deepcopy(peft.get_peft_model_state_dict(model))
    global_dict, global_auxiliary = global_aggregate(
        *(args, global_dict, local_dict_list, counts, clients, round, proxy_dict, opt_proxy_dict),
        auxiliary_info=(global_auxiliary, deltas),
    )
    peft.set_peft_model_state_dict(model, global_dict)
    if (round + 1) % args.save_model_freq == 0:
        trainer.save_model(Path(args.output_dir, f"checkpoint-{round + 1}"))
