"""What defenses need to know about models. Outside plugins may import all of it."""
