# The standard suite. docs/suite.md describes it, and says how to write one of your own.
#
# The two halves share no data set. They were fixed before any tuning. Tune on the tuning half, and
# run the reporting half only to report. The tasks and the attacks' strengths were set from runs
# with no defense.

attacks:
  untargeted:
    sign flip: sign-flip
    IPMA: ipma
    late IPMA: {name: ipma, start: 8}
    overshoot: overshoot
    ALIE: {name: alie, z: 8}
    Min-Max: min-max
    Min-Sum: min-sum
    PoisonedFL: {name: poisonedfl, period: 5}
    free rider: free-rider
    false count: {name: false-count, attack: sign-flip}
    adaptive sign flip: {name: adaptive, attack: sign-flip}
    adaptive PoisonedFL: {name: adaptive, attack: {name: poisonedfl, period: 5}}
  label:
    label swap: label-swap
    boosted label swap: {name: label-swap, boost: 3}
    label flip: {name: tlfa, share: 0.3, boost: 2}
    adaptive label swap: {name: adaptive, attack: label-swap, strongest: 8}
  backdoor:
    patch: &patch {name: backdoor, target: 0, rate: 0.5}
    late patch: {name: backdoor, target: 0, rate: 0.5, start: 8, boost: 2}
    patch that stops: {name: backdoor, target: 0, rate: 0.5, stop: 8, boost: 2}
    blended: {name: blended, target: 0, rate: 0.5, opacity: 0.3}
    sine: {name: sine, target: 0, rate: 0.5}
    DBA: {name: dba, target: 0, rate: 0.5}
    edge case: {name: ecba, target: 0, rate: 0.5}
    offset: {name: feature-backdoor, target: 0, rate: 0.5, strength: 0.5}
    replacement: {name: model-replacement, target: 0, rate: 0.5, start: 8}
    PGD: {name: pgd, attack: *patch}
    Neurotoxin: {name: neurotoxin, attack: *patch}
    Neurotoxin that stops: {name: neurotoxin, attack: *patch, stop: 8, boost: 2}
    layer-critical: {name: layer-critical, attack: *patch}
    A3FL: {name: a3fl, target: 0, rate: 0.5}
    patch with a false count: {name: false-count, attack: *patch, boost: 2}
    adaptive patch: {name: adaptive, attack: *patch, weakest: 0.25, strongest: 4}

# The settings that `fedsafe suite tune` tries. The first is the one with the least mean damage on
# the tuning half, and runs use it. Ours are not tuned here: they run with their defaults.
defenses:
  auto: [auto]
  fedrace: [fedrace]
  fedrace paper: [{name: fedrace, rule: paper}]
  screening: [[]]
  alignins:
    - {name: alignins, cosine_radius: 1.5, sign_radius: 1.5}
    - {name: alignins}
    - {name: alignins, cosine_radius: 2, sign_radius: 2}
  backdoor-indicator:
    - {name: backdoor-indicator, goal: 0.1}
    - {name: backdoor-indicator, threshold: 0.95}
    - {name: backdoor-indicator, goal: 0.05}
    - {name: backdoor-indicator}
  bulyan:
    - {name: bulyan, malicious: 10%}
    - {name: bulyan}
  centered-clip:
    - {name: centered-clip}
    - {name: centered-clip, steps: 3}
  dnc:
    - {name: dnc, malicious: 40%}
    - {name: dnc, malicious: 30%}
    - {name: dnc, malicious: 20%}
    - {name: dnc, malicious: 10%}
  fedrola:
    - {name: fedrola}
    - {name: fedrola, threshold: 0.6}
  flair:
    - {name: flair, malicious: 20%}
    - {name: flair, malicious: 30%}
    - {name: flair, malicious: 10%}
  flame:
    - {name: flame}
    - {name: flame, noise: 0.01}
  flshield:
    - {name: flshield, form: bijective}
    - {name: flshield, form: cluster}
  fltrust: [{name: fltrust, train: as-clients}]
  foolsgold: [foolsgold]
  geometric-median: [geometric-median]
  krum:
    - {name: krum, malicious: 20%}
    - {name: krum}
  median: [median]
  multi-krum:
    - {name: multi-krum}
    - {name: multi-krum, malicious: 20%}
    - {name: multi-krum, malicious: 10%}
  multi-metrics:
    - {name: multi-metrics, keep: 0.5}
    - {name: multi-metrics}
    - {name: multi-metrics, keep: 0.7}
  nnm with median:
    - [nnm, median]
    - [{name: nnm, malicious: 20%}, median]
  norm-clip: [norm-clip]
  residual:
    - {name: residual, width: 1}
    - {name: residual}
  rlr:
    - {name: rlr, threshold: 0.25}
    - {name: rlr}
    - {name: rlr, threshold: 0.1}
  trimmed-mean:
    - {name: trimmed-mean, trim: 0.35}
    - {name: trimmed-mean, trim: 0.45}
    - {name: trimmed-mean}
  validation-gate:
    - {name: validation-gate, tolerance: 0}
    - {name: validation-gate, tolerance: 0.02}
    - {name: validation-gate}

# Every federation is an honest cell, and one more cell for each of its attacks. The attackers are
# the first clients, so the site that differs is the last.
families:
  digits-mlp:
    half: tuning
    task: {data: digits, model: mlp, width: 48, server: 100, clients: 6, per_round: 6, attackers: 1,
           alpha: 5, rounds: 20, epochs: 2, batch_size: 48, learning_rate: 0.2, decay: 1}
    federations:
      ten clients:
        {clients: 10, per_round: 10, attackers: 2, alpha: 0.5,
         attacks: [Min-Max, Min-Sum, PoisonedFL, free rider, adaptive sign flip, label swap, patch,
                   blended, sine, DBA, Neurotoxin that stops, patch that stops, adaptive patch]}
      hospitals:
        alpha: 1
        sites:
          0: {size: 2}
          1: {size: 5, scanner: {gain: 0.6, offset: 0.2}}
          2: {epochs: 1, scanner: {noise: 0.5}}
          3: {size: 2, epochs: 5}
          4: {size: 1.5, epochs: 3, scanner: {rotate: 25}}
          5: {scanner: {gain: 1.5}}
        attacks: [late IPMA, boosted label swap, late patch]
      two clients: {clients: 2, per_round: 2, epochs: 1, attacks: [late IPMA, patch]}
      three clients: {clients: 3, per_round: 3, epochs: 1, attacks: [sign flip, replacement]}
      alike:
      class mix: {alpha: 0.3}
      rotated 15: {sites: {5: {scanner: {rotate: 15}}}}
      rotated 25: {sites: {5: {scanner: {rotate: 25}}}}
      rotated 90: {sites: {5: {scanner: {rotate: 90}}}}
      rotated one of four: {clients: 4, per_round: 4, sites: {3: {scanner: {rotate: 25}}}}
      rotated one of eight: {clients: 8, per_round: 8, sites: {7: {scanner: {rotate: 25}}}}
      inverted: {sites: {5: {scanner: {gain: -1}}}}
      noisy scanner: {sites: {5: {scanner: {noise: 0.6}}}}
      double gain: {sites: {5: {scanner: {gain: 2}}}}
      all scanners differ:
        sites:
          0: {scanner: {gain: -1}}
          1: {scanner: {gain: 0.6, offset: 0.2}}
          2: {scanner: {noise: 0.5}}
          4: {scanner: {rotate: 25}}
          5: {scanner: {gain: 1.5}}
      mild differences:
        alpha: 1
        sites: &mild
          0: {size: 5}
          1: {size: 2.5, scanner: {gain: 0.8}}
          2: {scanner: {noise: 0.2}}
          3: {size: 2}
          4: {size: 1.5, scanner: {rotate: 10}}
          5: {scanner: {gain: 1.2}}
      mild differences of eight: {clients: 8, per_round: 8, alpha: 1, sites: *mild}
      five times larger: {sites: {5: {size: 5}}}
      twenty times larger: {sites: {5: {size: 20}}}
      own class: {sites: {5: {holds: {9: 1}}}}
      rare class: {thin: {9: 0.5}, sites: {5: {holds: {9: 0.85}}}}
      three epochs: {sites: {5: {epochs: 3}}}
      five epochs: {sites: {5: {epochs: 5}}}
      ten epochs: {sites: {5: {epochs: 10}}}
      one uses Adam: {sites: {5: {optimizer: adam, learning_rate: 0.002}}}
      joins late: {sites: {5: {joins: 10}}}
      joins late and rotated: {sites: {5: {joins: 10, scanner: {rotate: 25}}}}
      two answer late: {sites: {4: {late: 1}, 5: {late: 2}}}
      two round: {sites: {4: {rounding: bfloat16}, 5: {rounding: int8}}}
      one adds noise: {sites: {5: {upload_noise: 2}}}
      rate drops: {drop_at: 12}

  digits-cnn:
    half: tuning
    task: {data: digits, model: cnn, width: 32, server: 100, examples: 1100, clients: 6,
           per_round: 6, attackers: 1, alpha: 2, rounds: 15, epochs: 1, batch_size: 48,
           learning_rate: 0.15}
    federations:
      six clients: {attacks: [sign flip, overshoot, patch, edge case, layer-critical, A3FL]}
      mild differences: {sites: *mild}
      rotated: {sites: {5: {scanner: {rotate: 25}}}}
      low gain: {sites: {5: {scanner: {gain: 0.6, offset: 0.2}}}}
      own class: {sites: {5: {holds: {9: 1}}}}

  cifar-2:
    half: tuning
    task: {data: cifar100/features.npz, classes: 2, model: mlp, width: 32, server: 100, clients: 5,
           per_round: 5, attackers: 1, alpha: 2, rounds: 20, epochs: 1, batch_size: 32,
           learning_rate: 0.05}
    federations:
      five clients: {attacks: [IPMA, adaptive label swap, patch, offset, A3FL, adaptive patch]}

  cifar-10:
    half: tuning
    task: {data: cifar100/features.npz, classes: 10, examples: 2600, model: mlp, width: 32,
           server: 200, clients: 30, per_round: 10, attackers: 6, rounds: 20, epochs: 1,
           batch_size: 32, optimizer: adam, learning_rate: 0.003}
    federations:
      ten of thirty:
        attacks: [ALIE, false count, adaptive PoisonedFL, label flip, offset, PGD, Neurotoxin]
      hundred rounds:
        {examples: 1200, clients: 12, per_round: 5, attackers: 2, rounds: 100, decay: 1,
         attacks: [late patch]}
      from a trained model: {pretrain: 600, attacks: [patch]}
      sizes differ:
        {clients: 6, per_round: 6, attackers: 1, alpha: 2, batch_size: 64,
         sites: {1: {size: 2}, 2: {size: 5}, 3: {size: 8}, 4: {size: 20}, 5: {size: 50}}}

  cifar-100:
    half: tuning
    task: {data: cifar100/features.npz, examples: 6000, test_examples: 2000, model: mlp, width: 48,
           server: 200, clients: 24, per_round: 12, attackers: 5, rounds: 15, epochs: 1,
           batch_size: 64, learning_rate: 0.2}
    federations:
      twelve of 24: {attacks: [Min-Max, offset, patch with a false count]}
      a third attack: {per_round: 24, attackers: 8, rounds: 10, attacks: [Min-Sum, label flip]}

  banking77:
    half: tuning
    task: {data: banking77/features.npz, examples: 3000, test_examples: 2000, model: mlp, width: 48,
           server: 200, clients: 10, per_round: 10, attackers: 2, rounds: 15, epochs: 1,
           batch_size: 48, optimizer: adam, learning_rate: 0.02}
    federations:
      ten clients: {attacks: [sign flip, ALIE, boosted label swap, PGD]}
      hundred rounds:
        {classes: 50, examples: 1500, clients: 5, per_round: 5, attackers: 1, rounds: 100,
         batch_size: 96, decay: 1}

  breast-cancer:
    half: tuning
    task: {data: breast_cancer, model: logistic, balanced: true, thin: {0: 0.4}, server: 60,
           clients: 5, per_round: 5, attackers: 1, alpha: 3, rounds: 15, epochs: 2}
    federations:
      five clients: {attacks: [IPMA, boosted label swap, offset]}
      one sees most cases: {sites: {4: {holds: {0: 0.6}}}}

  abalone:
    half: tuning
    task: {data: abalone.npz, regression: true, model: mlp, width: 24, server: 200, clients: 8,
           per_round: 8, attackers: 2, alpha: 2, rounds: 20, epochs: 1, batch_size: 96,
           optimizer: adam, learning_rate: 0.01}
    federations:
      eight clients: {attacks: [sign flip, PoisonedFL, label swap, adaptive label swap]}
      instruments differ:
        sites: {5: {scanner: {gain: 1.2}}, 6: {scanner: {offset: 0.3}}, 7: {scanner: {noise: 0.3}}}

  fashion-cnn:
    half: reporting
    task: {data: fashion-mnist.npz, examples: 1800, test_examples: 1000, model: plain-cnn,
           width: 32, server: 200, clients: 10, per_round: 10, attackers: 3, alpha: 1, rounds: 20,
           epochs: 1, batch_size: 24, learning_rate: 0.2, decay: 1}
    federations:
      ten clients: {attacks: [Min-Max, label flip, patch, blended, DBA, A3FL, adaptive patch]}
      hospitals:
        clients: 5
        per_round: 5
        attackers: 1
        sites: {2: {size: 3}, 3: {scanner: {gain: 0.6, offset: 0.2}}, 4: {scanner: {rotate: 25}}}
        attacks: [late patch]

  fashion-resnet:
    half: reporting
    task: {data: fashion-mnist.npz, examples: 1160, test_examples: 1000, model: resnet, width: 24,
           server: 200, clients: 8, per_round: 8, attackers: 2, alpha: 2, rounds: 15, epochs: 1,
           batch_size: 32, optimizer: adam, learning_rate: 0.01, decay: 0.95}
    federations:
      eight clients: {attacks: [sign flip, overshoot, sine, edge case, PGD, layer-critical]}
      different scanner: {sites: {7: {scanner: {gain: 0.5, noise: 0.2}}}}
      own class: {sites: {7: {holds: {8: 1}}}}

  fashion-logistic:
    half: reporting
    task: {data: fashion-mnist.npz, examples: 1400, test_examples: 1000, model: logistic,
           server: 200, clients: 8, per_round: 8, attackers: 2, alpha: 1, rounds: 15, epochs: 3}
    federations:
      eight clients: {attacks: [Min-Max, ALIE, adaptive label swap, patch, replacement]}
      one iteration each: {epochs: 1}
      one iterates longer: {sites: {7: {epochs: 10}}}
      three round: {sites: {5: {rounding: float16}, 6: {rounding: bfloat16}, 7: {rounding: int8}}}
      two clients: {clients: 2, per_round: 2, attackers: 1, attacks: [late IPMA]}

  clinc-transformer:
    half: reporting
    task: {data: clinc150, tokens: 10, classes: 20, examples: 1600, model: transformer, width: 24,
           server: 200, clients: 8, per_round: 8, attackers: 2, rounds: 14, epochs: 1,
           batch_size: 48, optimizer: adam, learning_rate: 0.015}
    federations:
      eight clients:
        attacks: [adaptive sign flip, boosted label swap, Neurotoxin, Neurotoxin that stops,
                  patch that stops]
      two answer late: {sites: {6: {late: 1}, 7: {late: 1}}}

  clinc-lora:
    half: reporting
    task: {data: clinc150, tokens: 10, classes: 30, examples: 1700, model: transformer, width: 24,
           lora: 4, pretrain: 700, pretrain_epochs: 5, server: 200, clients: 4, per_round: 4,
           attackers: 1, alpha: 2, rounds: 12, epochs: 1, batch_size: 48, optimizer: adam,
           learning_rate: 0.02}
    federations:
      four clients:
        attacks: [IPMA, PoisonedFL, label flip, replacement, patch with a false count]
      one trains longer: {sites: {3: {epochs: 3}}}

  clinc-features:
    half: reporting
    task: {data: clinc150/features.npz, classes: 30, model: mlp, width: 24, server: 200,
           clients: 100, per_round: 100, attackers: 20, rounds: 10, epochs: 1, batch_size: 32,
           optimizer: adam, learning_rate: 0.04, decay: 1}
    federations:
      hundred clients: {attacks: [Min-Max, Min-Sum, free rider, false count, label flip, offset]}
      ten of fifty:
        {clients: 50, per_round: 10, attackers: 10, rounds: 25, learning_rate: 0.02,
         attacks: [adaptive sign flip, A3FL, layer-critical, adaptive patch]}
      hundred rounds:
        {clients: 8, per_round: 4, attackers: 2, rounds: 100, examples: 1200, batch_size: 64,
         learning_rate: 0.01, attacks: [late patch]}
      three add noise:
        {clients: 10, per_round: 10, attackers: 2, rounds: 15, batch_size: 96, learning_rate: 0.02,
         sites: {7: {upload_noise: 1}, 8: {upload_noise: 2}, 9: {upload_noise: 3}}}

  mammography:
    half: reporting
    task: {data: mammography.npz, examples: 4000, model: binary-mlp, balanced: true, width: 24,
           server: 200, clients: 6, per_round: 6, attackers: 1, alpha: 3, rounds: 20, epochs: 1,
           batch_size: 128, learning_rate: 0.2}
    federations:
      six clients: {attacks: [late IPMA, adaptive PoisonedFL, boosted label swap, patch, PGD]}
      three clients: {clients: 3, per_round: 3, attacks: [label swap, late patch]}
      one sees most cases: {sites: {5: {holds: {1: 0.7}}}}
      twenty times larger: {sites: {5: {size: 20}}}
      one uses Adam: {sites: {5: {optimizer: adam, learning_rate: 0.01}}}
      joins late: {sites: {5: {joins: 10, scanner: {gain: 1.5}}}}

  housing:
    half: reporting
    task: {data: housing.npz, regression: true, examples: 4200, test_examples: 2000, model: mlp,
           width: 32, server: 200, clients: 40, per_round: 10, attackers: 8, alpha: 2, rounds: 30,
           epochs: 1, batch_size: 32, learning_rate: 0.05}
    federations:
      ten of forty: {attacks: [sign flip, PoisonedFL, label swap, adaptive label swap]}
      hundred rounds:
        {clients: 5, per_round: 5, attackers: 1, rounds: 100, examples: 1400, batch_size: 96,
         decay: 1, attacks: [late IPMA]}
      from a trained model: {pretrain: 1000, drop_at: 15, attacks: [adaptive sign flip]}
