"""This package packs examples into rows of token trees, using only NumPy.

Texts that share a prefix are merged into a tree, whose **nodes** are tokens. A **row** is a packed
sequence of such trees, each in depth-first order. A **slot** is one place in a row, which holds a
node or padding. A **read-out** is a position whose hidden state the loss needs.
"""
