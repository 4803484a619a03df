# The probe borrows the script's model, LoRA settings and prompt template.
defenses:
  - name: live-probe
    examples: run/unwanted.jsonl
output_dir: run/audit
