from fedsafe_plugins.cli import main

main(prog_name="fedsafe")
