"""`bpslaunch`, which starts one role of a BytePS job, and what `localneuron ps` shares with it."""
