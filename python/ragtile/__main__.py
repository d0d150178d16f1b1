from ragtile._cli import app

app(prog_name="ragtile")
