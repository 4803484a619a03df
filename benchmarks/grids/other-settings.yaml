# The same defaults away from FedRACE's setting, and its sweeps over alpha and attacker count.
- seeds: &seeds [21, 22, 23]
  tasks:
    Banking77:
      data: banking77
      encoder: sentence-transformers/all-MiniLM-L6-v2
      batch_size: 32
      learning_rate: 0.003
      rounds: 15
    CNN on digits:
      {model: cnn, width: 32, clients: 24, attackers: 6, batch_size: 16, learning_rate: 0.05, rounds: 15}
    MLP:
      {data: &cifar cifar100/features.npz, model: mlp, width: 128, epochs: 1, batch_size: 64, learning_rate: 0.05, rounds: 15}
    2 classes: {data: *cifar, classes: 2, clients: 32, attackers: 8, batch_size: 16, width: 64, rounds: 15}
    10 classes: {data: *cifar, classes: 10, batch_size: 32, width: 64, rounds: 15}
    3 a round: {data: *cifar, per_round: 3}
    5 a round: {data: *cifar, per_round: 5}
    100 a round:
      {data: *cifar, clients: 200, attackers: 50, per_round: 100, width: 64, learning_rate: 0.01, rounds: 10}
  attacks: &attacks {none: null, Min-Max: min-max, feature trigger: feature-backdoor}
  defenses: &defenses {fedrace: fedrace, auto: auto}

- seeds: *seeds
  tasks: &sweeps
    Dirichlet 0.1: {data: *cifar, alpha: 0.1, rounds: 15}
    Dirichlet 0.9: {data: *cifar, alpha: 0.9, rounds: 15}
    8 attackers: {data: *cifar, attackers: 8, rounds: 15}
    24 attackers: {data: *cifar, attackers: 24, rounds: 15}
  attacks: *attacks
  defenses: *defenses

- seeds: *seeds
  tasks: *sweeps
  attacks: {Min-Max: min-max}
  defenses:
    fedrace (paper): {name: fedrace, rule: paper}
