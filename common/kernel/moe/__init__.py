"""The kernels of a mixture-of-experts layer that multiply nothing: sort, dispatch and combine.

A slot is one of a token's top-k choices, and slots are numbered token by token. A row is a slot's
place in the matrices that the layer's GEMMs read and write.
"""
