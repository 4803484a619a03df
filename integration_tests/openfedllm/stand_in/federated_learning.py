"""A stand-in for OpenFedLLM's package, with its signatures and its habits."""

import random
from types import MethodType

import torch
from peft import get_peft_model_state_dict
from transformers import Trainer, TrainerCallback

ADAPTIVE = ("fedadagrad", "fedyogi", "fedadam")


def split_dataset(fed_args, script_args, dataset):
    return [dataset[i :: fed_args.num_clients] for i in range(fed_args.num_clients)]


def get_clients_this_round(fed_args, round):
    if fed_args.fed_alg.startswith("local"):
        return [int(fed_args.fed_alg[-1])]
    return sorted(random.Random(round).sample(range(fed_args.num_clients), fed_args.sample_clients))


def get_dataset_this_round(dataset, round, fed_args, script_args):
    return random.Random(round).sample(dataset, script_args.batch_size * script_args.max_steps)


def _filled(state, value=0.0):
    return {key: torch.full_like(tensor, value) for key, tensor in state.items()}


def get_proxy_dict(fed_args, global_dict):
    return _filled(global_dict), _filled(global_dict, fed_args.fedopt_tau**2)


def get_auxiliary_dict(fed_args, global_dict):
    def zeros():
        return _filled(global_dict) if fed_args.fed_alg == "scaffold" else None

    clients = range(fed_args.num_clients)
    return zeros(), [zeros() for _ in clients], [zeros() for _ in clients]


def get_fed_local_sft_trainer(
    script_args,
    fed_args,
    model,
    tokenizer,
    training_args,
    local_dataset,
    formatting_prompts_func,
    data_collator,
    global_dict,
    local_auxiliary,
    global_auxiliary,
):
    if fed_args.fed_alg == "fedadagrad":
        raise ValueError("Unsupported `fed_alg`: fedadagrad")
    columns = {name: [row[name] for row in local_dataset] for name in local_dataset[0]}
    rows = [tokenizer(text) for text in formatting_prompts_func(columns)]
    trainer = Trainer(model, training_args, data_collator, rows)
    if fed_args.fed_alg == "scaffold":
        correction = {key: global_auxiliary[key] - local_auxiliary[key] for key in global_dict}

        class Correct(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                for key, tensor in get_peft_model_state_dict(model).items():
                    tensor -= args.learning_rate * correction[key]

        def get_auxiliary_param(self):
            span = self.args.max_steps * self.args.learning_rate
            new = {
                key: (global_dict[key] - tensor) / span - correction[key]
                for key, tensor in get_peft_model_state_dict(model).items()
            }
            return new, {key: new[key] - local_auxiliary[key] for key in new}

        trainer.add_callback(Correct())
        trainer.get_auxiliary_param = MethodType(get_auxiliary_param, trainer)
    return trainer


def get_fed_local_dpo_trainer(*args):
    raise NotImplementedError("DPO is tested in OpenFedLLM itself")


def global_aggregate(
    fed_args,
    global_dict,
    local_dict_list,
    sample_num_list,
    clients_this_round,
    round_idx,
    proxy_dict=None,
    opt_proxy_dict=None,
    auxiliary_info=None,
):
    algorithm, beta1, beta2 = fed_args.fed_alg, fed_args.fedopt_beta1, fed_args.fedopt_beta2
    counts = {i: 1 if algorithm in ADAPTIVE else sample_num_list[i] for i in clients_this_round}
    for key, old in global_dict.items():
        mean = sum(local_dict_list[i][key] * n for i, n in counts.items()) / sum(counts.values())
        if algorithm not in ("fedavgm", *ADAPTIVE):
            global_dict[key] = mean
            continue
        keep = beta1 if round_idx and algorithm != "fedadagrad" else 0
        step = proxy_dict[key] = (mean - old).lerp(proxy_dict[key], keep)
        if algorithm == "fedavgm":
            global_dict[key] = old + step
            continue
        square, moment = step**2, opt_proxy_dict[key]
        moment += {
            "fedadagrad": square,
            "fedyogi": (1 - beta2) * square * (square - moment).sign(),
            "fedadam": (1 - beta2) * (square - moment),
        }[algorithm]
        old += fed_args.fedopt_eta * step / (moment.sqrt() + fed_args.fedopt_tau)
    if algorithm != "scaffold":
        return global_dict, None
    shared, deltas = auxiliary_info
    for key, tensor in shared.items():
        tensor += sum(deltas[i][key] for i in clients_this_round) / fed_args.num_clients
    return global_dict, shared
