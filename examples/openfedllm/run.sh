#!/bin/sh
# Two rounds of SmolLM2 on a CPU. Further arguments go to main_sft.py.
set -eu
OPENFEDLLM_DIR=$(cd "${OPENFEDLLM_DIR:?name an OpenFedLLM checkout}" && pwd)
cd "$(dirname "$0")"
python make_data.py

fedsafe run --config guard.yaml with_attacker.py \
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --use_peft \
    --local_data_dir run/ --dataset_name yahma/alpaca-cleaned --output_dir run \
    --num_rounds 2 --num_clients 3 --sample_clients 3 --save_model_freq 2 \
    --max_steps 3 --batch_size 4 --learning_rate 1e-3 "$@"
