# A streamed data set: data.path= a hub id or a data set folder.
source: hub
