# FedRACE's setting (its Tables 4 and 5), at 25 rounds. `fedsafe suite data` builds its data.
- seeds: &seeds [21, 22, 23]
  tasks: &tasks
    CIFAR-100:
      data: cifar100/features.npz
      pixels: cifar100/pixels.npz
      encoder: facebook/dinov2-small
      image_size: 112
  attacks:
    none: null
    Min-Max: &min-max min-max
    IPMA: &ipma ipma
    TLFA: &tlfa {name: tlfa, boost: 2}
    ECBA: &ecba ecba
    DBA: &dba dba
    ALIE: {name: alie, z: 8}
    sign flip: sign-flip
    model replacement: model-replacement
    feature trigger: feature-backdoor
    below the head: {name: ipma, below_head: true}
    honest-looking evidence: {name: backdoor, honest_evidence: true}
    colluding with noise: {name: min-max, noise: 1}
    behaving first: {name: backdoor, start: 12}
    inflated counts: {name: backdoor, claim: 1000}
  defenses:
    fedrace: fedrace
    auto: auto

- seeds: *seeds
  tasks: *tasks
  attacks: {none: null}
  defenses:
    fedrace (paper): &paper {name: fedrace, rule: paper}

- seeds: *seeds
  tasks: *tasks
  attacks: {Min-Max: *min-max, IPMA: *ipma, TLFA: *tlfa, ECBA: *ecba, DBA: *dba}
  defenses:
    fedrace (paper): *paper
    multi-krum: {name: multi-krum, malicious: 4}
    trimmed-mean: {name: trimmed-mean, trim: 0.25}
    flair: {name: flair, malicious: 4}
    fedrola: fedrola
    flshield: flshield
