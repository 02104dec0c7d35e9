"""Reading interaction logs and catalogues, deriving positives, and splitting them."""
