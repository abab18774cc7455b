# The activations are inlined from activations.pxd. This module gives Python their constants.


def follows_from_output(int function):
    return keeps_output(function)
