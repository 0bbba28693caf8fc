# Your own text, JSON Lines, CSV or Parquet: data.path= a file, a folder or a glob.
source: files
