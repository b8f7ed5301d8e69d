from crispseg import CRF, Appearance, Smoothness

WEAK_CRF = CRF([Smoothness(1, 0.3), Appearance(6, 15, 1.5)])
