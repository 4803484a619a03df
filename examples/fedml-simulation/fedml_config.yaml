common_args: {training_type: simulation, random_seed: 0}
comm_args: {backend: sp}
data_args: {dataset: digits}
device_args: {using_gpu: false, gpu_mapping_key: none}
tracking_args: {enable_tracking: false, enable_wandb: false}
validation_args: {frequency_of_the_test: 10}
train_args:
  federated_optimizer: FedAvg
  client_num_in_total: 7
  client_num_per_round: 7
  comm_round: 10
  epochs: 2
  client_optimizer: sgd
  learning_rate: 0.2

fedsafe_args:
  fedsafe: fedrace
