# A first grid, which needs no download and takes about a minute.
tasks:
  digits: {model: mlp, width: 64, clients: 16, attackers: 4, rounds: 15, batch_size: 16, learning_rate: 0.1}
attacks:
  none: null
  IPMA: ipma
  backdoor: {name: backdoor, rate: 0.5}
defenses:
  auto: auto
  median: median
  clipped Multi-Krum: [{name: multi-krum, malicious: 4}, norm-clip]
