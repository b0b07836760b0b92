"""Settings. The models here generate the CRDs, the flags and the reference docs."""
