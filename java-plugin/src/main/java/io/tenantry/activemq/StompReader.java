package io.tenantry.activemq;

import java.io.ByteArrayInputStream;
import java.io.DataInput;
import java.io.DataInputStream;
import java.io.DataOutput;
import java.io.IOException;
import java.io.InputStream;
import java.io.SequenceInputStream;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import org.apache.activemq.transport.stomp.Stomp;
import org.apache.activemq.transport.stomp.StompFrame;
import org.apache.activemq.transport.stomp.StompFrameError;
import org.apache.activemq.transport.stomp.StompWireFormat;
import org.apache.activemq.util.ByteSequence;
import org.apache.activemq.wireformat.WireFormat;

/**
 * Reads ordinary SEND frames for ActiveMQ, whose own parser takes 10 KiB of memory for each header.
 * That wins back the time that the plugin's checks and stamps cost.
 *
 * <p>An ordinary frame is short, and its headers are printable ASCII with no escape. At the first
 * byte of anything else, ActiveMQ's parser reads the whole frame from its start, so every limit and
 * every error stays ActiveMQ's.
 */
final class StompReader implements WireFormat {
  private static final byte[] SEND = "SEND\n".getBytes(StandardCharsets.US_ASCII);

  /** So few bytes hold fewer and shorter headers than ActiveMQ allows. */
  private static final int MAX_HEAD = 1024;

  /** The most bytes in an ordinary frame. */
  private static final int MAX_FRAME = 4096;

  private final StompWireFormat format;

  /** The bytes of the current frame that have been read. */
  private final byte[] seen = new byte[MAX_FRAME];

  private int count;

  /** Whether ActiveMQ's parser has accepted a frame, which must be CONNECT, and refused none. */
  private boolean isOpen;

  private boolean hasFailed;

  StompReader(StompWireFormat format) {
    this.format = format;
  }

  @Override
  public Object unmarshal(DataInput in) throws IOException {
    count = 0;
    // STOMP 1.0 trims values.
    boolean mayRead = isOpen && !Stomp.V1_0.equals(format.getStompVersion());
    Object frame = mayRead ? ordinarySend(in) : null;
    if (frame == null) {
      InputStream again = new ByteArrayInputStream(seen, 0, count);
      frame = format.unmarshal(count == 0 ? in : new DataInputStream(followedBy(again, in)));
      hasFailed |= frame instanceof StompFrameError;
      isOpen = !hasFailed;
    }
    return frame;
  }

  /** It is null as soon as the frame proves to be of another kind. */
  private StompFrame ordinarySend(DataInput in) throws IOException {
    // Line feeds between frames are heart-beats.
    while (next(in) == '\n') {
      count = 0;
    }
    while (seen[count - 1] == SEND[count - 1] && count < SEND.length) {
      next(in);
    }
    Map<String, String> headers = seen[count - 1] == SEND[count - 1] ? headers(in) : null;
    byte[] body = headers == null ? null : body(in, headers.get(Stomp.Headers.CONTENT_LENGTH));
    return body == null ? null : new StompFrame(Stomp.Commands.SEND, headers, body);
  }

  private Map<String, String> headers(DataInput in) throws IOException {
    Map<String, String> headers = new HashMap<>();
    int start = count;
    int colon = -1;
    while (count < MAX_HEAD) {
      byte read = next(in);
      if (read == '\n' && count == start + 1) {
        return headers;
      } else if (read == '\n' && colon > start) {
        headers.putIfAbsent(text(start, colon), text(colon + 1, count - 1));
        start = count;
      } else if (read < ' ' || read == '\\') {
        break;
      } else if (read == ':' && colon < start) {
        colon = count - 1;
      }
    }
    return null;
  }

  private byte[] body(DataInput in, String length) throws IOException {
    long most = Math.min(format.getMaxDataLength(), format.getMaxFrameSize() - count);
    int start = count;
    if (length == null) {
      while (count < MAX_FRAME && count - start < most) {
        if (next(in) == 0) {
          return Arrays.copyOfRange(seen, start, count - 1);
        }
      }
      return null;
    }
    int size = length.isEmpty() || length.length() > 4 ? -1 : 0;
    for (int at = 0; at < length.length() && size >= 0; at++) {
      int digit = Character.digit(length.charAt(at), 10);
      size = digit < 0 ? -1 : size * 10 + digit;
    }
    if (size < 0 || size >= Math.min(most, MAX_FRAME - start)) {
      return null;
    }
    in.readFully(seen, start, size);
    count += size;
    return next(in) == 0 ? Arrays.copyOfRange(seen, start, start + size) : null;
  }

  private byte next(DataInput in) throws IOException {
    seen[count] = in.readByte();
    return seen[count++];
  }

  private String text(int from, int to) {
    return new String(seen, from, to - from, StandardCharsets.ISO_8859_1);
  }

  /** ActiveMQ gives a socket to its parser as a DataInputStream. */
  private static InputStream followedBy(InputStream first, DataInput rest) {
    return new SequenceInputStream(first, (InputStream) rest);
  }

  @Override
  public Object unmarshal(ByteSequence packet) throws IOException {
    return format.unmarshal(packet);
  }

  @Override
  public ByteSequence marshal(Object command) throws IOException {
    return format.marshal(command);
  }

  @Override
  public void marshal(Object command, DataOutput out) throws IOException {
    format.marshal(command, out);
  }

  @Override
  public void setVersion(int version) {
    format.setVersion(version);
  }

  @Override
  public int getVersion() {
    return format.getVersion();
  }
}
