package io.tenantry.activemq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.ByteArrayInputStream;
import java.io.DataInput;
import java.io.DataInputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import org.apache.activemq.transport.stomp.StompFrame;
import org.apache.activemq.transport.stomp.StompFrameError;
import org.apache.activemq.transport.stomp.StompWireFormat;
import org.apache.activemq.wireformat.WireFormat;
import org.junit.jupiter.api.Test;

class StompReaderTest {
  private static final String[] FLAWS = {
    "\r", "\n", "\0", ":", " ", "\\", "\\c", "é", "-", "7", "x".repeat(1100), "y".repeat(11_000)
  };

  private int framesOfActiveMq;

  @Test
  void anyInputIsReadAsActiveMqReadsIt() {
    Random random = new Random(1);
    int spared = 0;
    for (int round = 0; round < 5000; round++) {
      StringBuilder input = new StringBuilder(random.nextInt(20) == 0 ? "" : "CONNECT\n\n\0");
      for (int frames = 0; frames < 4; frames++) {
        input.append(frame(random));
      }
      byte[] bytes = input.toString().getBytes(StandardCharsets.UTF_8);
      String version = List.of("1.0", "1.1", "1.2", "1.2").get(random.nextInt(4));
      int[] limits = {
        random.nextBoolean() ? 1 << 20 : random.nextInt(12),
        random.nextBoolean() ? 1 << 20 : 20 + random.nextInt(60)
      };

      framesOfActiveMq = 0;
      List<Object> expected = read(format(version, limits), bytes);
      spared += framesOfActiveMq;
      framesOfActiveMq = 0;
      assertEquals(
          expected, read(new StompReader(format(version, limits)), bytes), "round " + round);
      spared -= framesOfActiveMq;
    }
    assertTrue(spared > 2000, "only " + spared + " frames were read without ActiveMQ's parser");
  }

  private static String frame(Random random) {
    String body =
        "b".repeat(random.nextInt(30) == 0 ? 4000 + random.nextInt(120) : random.nextInt(10));
    StringBuilder frame = new StringBuilder(random.nextInt(8) == 0 ? "\nSUBSCRIBE\n" : "SEND\n");
    for (int headers = random.nextInt(4); headers > 0; headers--) {
      frame.append(List.of("a:1\n", "a:2:3\n", "bc:\n", "d: e \n").get(random.nextInt(4)));
    }
    frame.append(random.nextBoolean() ? "content-length:" + body.length() + "\n" : "");
    frame.append('\n').append(body).append("\0\n");
    int at = random.nextInt(Math.min(frame.length(), 50));
    if (random.nextInt(4) == 0) {
      frame.replace(at, at + random.nextInt(2), FLAWS[random.nextInt(FLAWS.length)]);
    }
    return frame.toString();
  }

  private StompWireFormat format(String version, int[] limits) {
    StompWireFormat format =
        new StompWireFormat() {
          @Override
          public Object unmarshal(DataInput in) throws IOException {
            framesOfActiveMq++;
            return super.unmarshal(in);
          }
        };
    format.setStompVersion(version);
    format.setMaxDataLength(limits[0]);
    format.setMaxFrameSize(limits[1]);
    return format;
  }

  /** Each frame or error, up to the exception that ends the input. */
  private static List<Object> read(WireFormat format, byte[] bytes) {
    List<Object> found = new ArrayList<>();
    DataInputStream in = new DataInputStream(new ByteArrayInputStream(bytes));
    try {
      while (true) {
        StompFrame frame = (StompFrame) format.unmarshal(in);
        found.add(
            frame instanceof StompFrameError
                ? ((StompFrameError) frame).getException().getMessage()
                : List.of(
                    frame.getAction(), frame.getHeaders(), Arrays.toString(frame.getContent())));
      }
    } catch (IOException end) {
      found.add(end.getClass());
      return found;
    }
  }
}
