# A control: the updates of the struck steps are dropped, and nothing else happens.
# It reads only rate, steps and seed, so that it can stand beside any other fault.
name: drop  # The kind of fault. A copy of this file keeps it.
