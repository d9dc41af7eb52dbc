from embedx.cli import main

main(prog_name="embedx")
