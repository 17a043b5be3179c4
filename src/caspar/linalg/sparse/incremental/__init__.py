"""An LDLᵀ of JᵀJ that is kept while rows of J come, change and go, as in iSAM2 (Kaess and others, 2012).

It is the multifrontal method on *elements*: dense rows of [J r] over a few *vertices*, each a block of columns. Every
front keeps its Schur complement. So a change costs only the fronts from there to the root: the host orders those anew
(`analysis`, `forest`), and the staged code (`factor`) finds the ones that are out of date. `inverse` reads covariances.
"""
