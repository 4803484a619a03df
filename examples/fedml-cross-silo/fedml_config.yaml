common_args: {training_type: cross_silo, scenario: horizontal, random_seed: 0}
comm_args: {backend: GRPC, grpc_ipconfig_path: addresses.csv}
data_args: {dataset: digits}
device_args: {using_gpu: false, worker_num: 4}
tracking_args: {enable_tracking: false, enable_wandb: false}
validation_args: {frequency_of_the_test: 10}
train_args:
  federated_optimizer: FedAvg
  client_num_in_total: 4
  client_num_per_round: 4
  comm_round: 5
  epochs: 2
  client_optimizer: sgd
  learning_rate: 0.2
