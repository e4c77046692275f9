"""`nccom-test`: the predicted speed of collectives, whose data is really moved."""
